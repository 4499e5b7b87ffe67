#include "client/process/listener.h"

#include <stdlib.h>

#include "base/table.h"
#include "base/thread.h"
#include "generated/client_calls.h"

typedef struct listener {
    ob_handle handle;
    CUlogsCallback on_log;
    CUasyncCallback on_notification;
    void *data;
} listener;

typedef struct notification {
    listener to;
    CUasyncNotificationInfo info;
} notification;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table listeners;
static _Thread_local bool in_notification;

static void forget(ob_handle handle)
{
    pthread_mutex_lock(&lock);
    free(ob_table_get(&listeners, handle));
    ob_table_remove(&listeners, handle);
    pthread_mutex_unlock(&lock);
}

CUresult ob_listener_add(ob_thread *thread, CUlogsCallback on_log, CUasyncCallback on_notification, CUdevice device,
                         void *data, ob_handle *handle)
{
    listener *added = malloc(sizeof *added);
    if (added == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = ob_session_pick_handle(thread->session);
    *added = (listener){*handle, on_log, on_notification, data};
    pthread_mutex_lock(&lock);
    bool kept = ob_table_put(&listeners, *handle, added);
    pthread_mutex_unlock(&lock);
    if (!kept) {
        free(added);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    CUresult result = ob_call_obListen(thread, *handle, on_log != NULL, device);
    if (result != CUDA_SUCCESS)
        forget(*handle);
    return result;
}

CUresult ob_listener_remove(ob_thread *thread, ob_handle handle, bool to_log, CUdevice device)
{
    CUresult result = ob_call_obStopListening(thread, handle, to_log, device);
    if (result == CUDA_SUCCESS)
        forget(handle);
    return result;
}

static void *notify(void *argument)
{
    notification *sent = argument;
    in_notification = true;
    sent->to.on_notification(&sent->info, sent->to.data, ob_pointer_to(sent->to.handle));
    free(sent);
    return NULL;
}

/* A notification is rare, and its callback may call CUDA to free memory, so it gets a thread of its own. */
static ob_status start_notifying(const listener *to, const void *body, size_t size)
{
    if (size != sizeof(CUasyncNotificationInfo))
        return OB_INVALID;
    notification *sent = malloc(sizeof *sent);
    if (sent == NULL)
        return OB_NO_MEMORY;
    sent->to = *to;
    memcpy(&sent->info, body, size);
    if (ob_thread_start("ob-notify", notify, sent))
        return OB_OK;
    free(sent);
    return OB_NO_MEMORY;
}

ob_status ob_listener_receive(ob_session *session, const ob_notice *notice)
{
    char body[OB_MAX_CALLBACK_BODY + 1] = "";
    if (notice->size > OB_MAX_CALLBACK_BODY)
        return OB_INVALID;
    ob_status status = notice->size > 0 ? ob_link_read(session->connection.link, body, notice->size) : OB_OK;
    pthread_mutex_lock(&lock);
    const listener *found = ob_table_get(&listeners, notice->subject);
    listener to = found != NULL && status == OB_OK ? *found : (listener){0};
    pthread_mutex_unlock(&lock);
    if (to.on_log != NULL) /* here, so that it has run when the call that failed returns */
        to.on_log(to.data, notice->code, body, notice->size);
    return to.on_notification != NULL ? start_notifying(&to, body, notice->size) : status;
}

CUresult ob_cuDeviceRegisterAsyncNotification(ob_thread *thread, CUdevice device, CUasyncCallback callbackFunc,
                                              void *userData, CUasyncCallbackHandle *callback)
{
    if (in_notification || callbackFunc == NULL || callback == NULL)
        return in_notification ? CUDA_ERROR_NOT_PERMITTED : CUDA_ERROR_INVALID_VALUE;
    ob_handle handle;
    CUresult result = ob_listener_add(thread, NULL, callbackFunc, device, userData, &handle);
    if (result == CUDA_SUCCESS)
        *callback = ob_pointer_to(handle);
    return result;
}

CUresult ob_cuDeviceUnregisterAsyncNotification(ob_thread *thread, CUdevice device, CUasyncCallbackHandle callback)
{
    return in_notification ? CUDA_ERROR_NOT_PERMITTED
                           : ob_listener_remove(thread, ob_handle_of(callback), false, device);
}
