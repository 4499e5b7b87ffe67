#include "server/progress/host_call.h"

#include <pthread.h>

#include "base/doorbell.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/outbox.h"
#include "server/progress/fault.h"
#include "server/progress/progress.h"

typedef struct waiter {
    struct waiter *next;
    uint32_t serial;
    void *bytes;
    size_t size;
    _Atomic bool done;
} waiter;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static waiter *waiters;
static uint32_t last_serial; /* even, so that no serial is zero */
static ob_doorbell call_done;

static bool is_done(void *argument)
{
    return atomic_load(&((waiter *)argument)->done);
}

void ob_host_call_run(uint64_t id, CUresult status, void *bytes, size_t size)
{
    pthread_mutex_lock(&lock);
    waiter self = {.next = waiters, .serial = (last_serial += 2) + 1, .bytes = bytes, .size = size};
    waiters = &self;
    pthread_mutex_unlock(&lock);

    ob_progress_collect(true);
    ob_outbox_send((ob_notice){.type = OB_NOTICE_HOST_CALL, .code = status, .subject = id, .detail = self.serial},
                   NULL);
    ob_doorbell_wait(&call_done, is_done, &self);
} // NOLINT(clang-analyzer-core.StackAddressEscape): the receiver unlinks `self` before it sets `done`

ob_status ob_host_call_receive(ob_link *link, uint32_t serial, size_t size)
{
    pthread_mutex_lock(&lock);
    waiter **at = &waiters;
    while (*at != NULL && (*at)->serial != serial)
        at = &(*at)->next;
    waiter *found = *at;
    if (found != NULL)
        *at = found->next;
    pthread_mutex_unlock(&lock);
    if (found == NULL || found->size != size)
        ob_outbox_give_up("the client answered a host call that was not made");

    ob_status status = size > 0 ? ob_link_read(link, found->bytes, size) : OB_OK;
    atomic_store(&found->done, true);
    ob_doorbell_ring(&call_done);
    return status;
}

void ob_host_call_stand_in(void *id)
{
    ob_host_call_run(ob_handle_of(id), CUDA_SUCCESS, NULL, 0);
}

static void callback_stand_in(CUstream stream, CUresult status, void *id)
{
    (void)stream;
    ob_host_call_run(ob_handle_of(id), status, NULL, 0);
}

void ob_host_call_announce(uint64_t id)
{
    ob_outbox_send((ob_notice){.type = OB_NOTICE_HOST_CALL, .subject = id}, NULL);
}

static void notice_stand_in(void *id)
{
    ob_progress_collect(true);
    ob_host_call_announce(ob_handle_of(id));
}

CUresult ob_serve_obHostCall(CUstream stream, uint64_t id, int form)
{
    if (form != OB_HOST_CALLBACK)
        return ob_driver.cuLaunchHostFunc(stream, form == OB_HOST_NOTICE ? notice_stand_in : ob_host_call_stand_in,
                                          ob_pointer_to(id));
    CUresult result = ob_driver.cuStreamAddCallback(stream, callback_stand_in, ob_pointer_to(id), 0);
    if (!ob_result_is_sticky(result))
        return result;
    /* The program added it before it could know of the fault, and so counts on its running once. */
    ob_fault_report(ob_call_current()->context, OB_OP_obHostCall, result);
    ob_outbox_send((ob_notice){.type = OB_NOTICE_HOST_CALL, .code = result, .subject = id}, NULL);
    return CUDA_SUCCESS;
}
