#include "server/profile/gate.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/doorbell.h"
#include "base/thread.h"
#include "server/core/driver.h"

enum { PATIENCE_MICROSECONDS = 10000 };

struct ob_gate {
    LIST_ENTRY(ob_gate) link;
    _Atomic uint32_t *opened; /* in pinned memory: how many of the closings are over */
    uint32_t closed, closed_at_last_look;
};

/* Never held during a driver call. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, ob_gate) gates;
static _Atomic bool has_closed_any;
static ob_doorbell gate_closed;

static bool has_work(void *unused)
{
    (void)unused;
    return has_closed_any;
}

/* A launch may wait for its whole context, as when it needs a larger stack, and so for its own gate. */
static void *open_stuck_gates(void *unused)
{
    for (;;) {
        ob_doorbell_sleep(&gate_closed, has_work, unused, -1);
        usleep(PATIENCE_MICROSECONDS);
        pthread_mutex_lock(&lock);
        has_closed_any = false;
        for (ob_gate *gate = LIST_FIRST(&gates); gate != NULL; gate = LIST_NEXT(gate, link)) {
            if (gate->closed == gate->closed_at_last_look)
                *gate->opened = gate->closed;
            else
                has_closed_any = true;
            gate->closed_at_last_look = gate->closed;
        }
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

bool ob_gates_start(void)
{
    return ob_thread_start("ob-gates", open_stuck_gates, NULL);
}

ob_gate *ob_gate_new(void)
{
    ob_gate *gate = calloc(1, sizeof *gate);
    if (gate == NULL || ob_driver.cuMemHostAlloc((void **)&gate->opened, sizeof *gate->opened,
                                                 CU_MEMHOSTALLOC_DEVICEMAP) != CUDA_SUCCESS) {
        free(gate);
        return NULL;
    }
    *gate->opened = 0;
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&gates, gate, link);
    pthread_mutex_unlock(&lock);
    return gate;
}

void ob_gate_free(ob_gate *gate)
{
    pthread_mutex_lock(&lock);
    LIST_REMOVE(gate, link);
    pthread_mutex_unlock(&lock);
    ob_driver.cuMemFreeHost((void *)gate->opened);
    free(gate);
}

void ob_gate_close(ob_gate *gate, CUstream stream)
{
    pthread_mutex_lock(&lock);
    uint32_t closing = ++gate->closed;
    has_closed_any = true;
    pthread_mutex_unlock(&lock);
    ob_doorbell_ring(&gate_closed);
    ob_driver.cuStreamWaitValue32_v2(stream, (CUdeviceptr)gate->opened, closing, CU_STREAM_WAIT_VALUE_GEQ);
}

void ob_gate_open(ob_gate *gate)
{
    pthread_mutex_lock(&lock);
    *gate->opened = gate->closed;
    pthread_mutex_unlock(&lock);
}
