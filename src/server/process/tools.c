/* The driver's log and notifications. */
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/core/outbox.h"

static void call_back(void *listener, unsigned code, const void *body, size_t size)
{
    ob_notice notice = {.type = OB_NOTICE_CALLBACK, .code = code, .subject = ob_handle_of(listener)};
    notice.size = ob_min(size, OB_MAX_CALLBACK_BODY);
    ob_outbox_send(notice, body);
}

static void forward_log(void *listener, CUlogLevel level, char *message, size_t length)
{
    call_back(listener, level, message, length);
}

static void forward_notification(CUasyncNotificationInfo *info, void *listener, CUasyncCallbackHandle handle)
{
    (void)handle;
    call_back(listener, 0, info, sizeof *info);
}

static ob_handle_kind kind_of(bool to_log)
{
    return to_log ? OB_HANDLE_CUlogsCallbackHandle : OB_HANDLE_CUasyncCallbackHandle;
}

CUresult ob_serve_obListen(ob_handle listener, int to_log, CUdevice device)
{
    if (!ob_handles_is_free(listener))
        return CUDA_ERROR_INVALID_VALUE;
    void *name = ob_pointer_to(listener);
    CUlogsCallbackHandle log = NULL;
    CUasyncCallbackHandle notifications = NULL;
    CUresult result =
        to_log ? ob_driver.cuLogsRegisterCallback(forward_log, name, &log)
               : ob_driver.cuDeviceRegisterAsyncNotification(device, forward_notification, name, &notifications);
    void *real = to_log ? (void *)log : notifications;
    return result == CUDA_SUCCESS ? ob_handles_adopt(kind_of(to_log), listener, real, 0) : result;
}

CUresult ob_serve_obStopListening(ob_handle listener, int to_log, CUdevice device)
{
    void *real;
    if (listener == 0 || !ob_handles_import(kind_of(to_log), listener, &real))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result =
        to_log ? ob_driver.cuLogsUnregisterCallback(real) : ob_driver.cuDeviceUnregisterAsyncNotification(device, real);
    if (result == CUDA_SUCCESS)
        ob_handles_remove(listener);
    return result;
}

CUresult ob_serve_obLogsDump(CUlogIterator *iterator, char *text, size_t *size, unsigned flags)
{
    if (text == NULL || size == NULL || *size > OB_MAX_LOG_DUMP)
        return CUDA_ERROR_INVALID_VALUE;
    return ob_driver.cuLogsDumpToMemory(iterator, text, size, flags);
}
