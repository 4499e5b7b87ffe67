#include "client/model/host_call.h"

#include <stdlib.h>

#include "base/table.h"
#include "base/thread.h"
#include "client/memory/mirror.h"
#include "client/session/session.h"
#include "client/session/tickets.h"

typedef struct request {
    struct request *next;
    ob_host_call call;
    CUresult status;
    uint32_t serial;
} request;

_Atomic unsigned ob_host_functions_pending;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table calls;
static uint64_t last_id;
static bool runner_started;
static _Atomic(request *) first_request;
static request *last_request;
static ob_doorbell requested;

static bool counts_as_pending(const ob_host_call *call)
{
    return call->bytes == NULL && !call->lasting;
}

static bool has_request(void *unused)
{
    (void)unused;
    return first_request != NULL;
}

static void run(const request *asked)
{
    const ob_host_call *call = &asked->call;
    if (call->function != NULL)
        call->function(call->data);
    if (call->callback != NULL)
        call->callback(call->stream, asked->status, call->data);
    if (counts_as_pending(call))
        ob_host_functions_pending--;
    ob_mirror_publish();
    if (call->returned != 0)
        ob_ticket_close(call->returned);
    if (asked->serial != 0)
        ob_session_send(OB_MESSAGE_HOST_DONE, asked->serial, call->bytes, call->size);
    if (call->owns_data)
        free(call->data);
}

static void *run_requests(void *unused)
{
    for (;;) {
        ob_doorbell_wait(&requested, has_request, unused);
        pthread_mutex_lock(&lock);
        request *asked = first_request;
        first_request = asked->next;
        pthread_mutex_unlock(&lock);
        run(asked);
        free(asked);
    }
    return NULL;
}

CUresult ob_host_call_add(const ob_host_call *call, uint64_t *id)
{
    ob_host_call *kept = malloc(sizeof *kept);
    if (kept == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *kept = *call;
    pthread_mutex_lock(&lock);
    runner_started = runner_started || ob_thread_start("ob-host-calls", run_requests, NULL);
    *id = ++last_id;
    bool added = runner_started && ob_table_put(&calls, *id, kept);
    pthread_mutex_unlock(&lock);
    if (!added) {
        free(kept);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    ob_host_functions_pending += counts_as_pending(call);
    return CUDA_SUCCESS;
}

void ob_host_call_remove(uint64_t id)
{
    pthread_mutex_lock(&lock);
    ob_host_call *call = ob_table_get(&calls, id);
    ob_table_remove(&calls, id);
    pthread_mutex_unlock(&lock);
    if (call != NULL && counts_as_pending(call))
        ob_host_functions_pending--;
    if (call != NULL && call->owns_data)
        free(call->data);
    free(call);
}

ob_status ob_host_call_receive(const ob_notice *notice)
{
    request *asked = malloc(sizeof *asked);
    if (asked == NULL)
        return OB_NO_MEMORY;
    pthread_mutex_lock(&lock);
    ob_host_call *call = notice->size == 0 ? ob_table_get(&calls, notice->subject) : NULL;
    bool known = call != NULL;
    if (known) {
        *asked = (request){.call = *call, .status = notice->code, .serial = (uint32_t)notice->detail};
        if (first_request == NULL)
            first_request = asked;
        else
            last_request->next = asked;
        last_request = asked;
    }
    if (known && !call->lasting) {
        ob_table_remove(&calls, notice->subject);
        free(call);
    }
    pthread_mutex_unlock(&lock);
    if (!known) {
        free(asked);
        return OB_INVALID;
    }
    ob_doorbell_ring(&requested);
    return OB_OK;
}
