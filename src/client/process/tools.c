#include "client/process/tools.h"

#include <stdio.h>

#include "client/process/listener.h"
#include "client/process/start.h"
#include "client/session/entry.h"
#include "generated/client_calls.h"

CUresult ob_tool_begin(ob_thread *thread)
{
    CUresult result = ob_connect(thread);
    if (result == CUDA_SUCCESS && (result = thread->session->ended) == CUDA_SUCCESS)
        ob_lock();
    return result;
}

CUresult ob_tool_finish(CUresult result)
{
    ob_unlock();
    return result;
}

CUresult ob_cuLogsRegisterCallback(ob_thread *thread, CUlogsCallback callbackFunc, void *userData,
                                   CUlogsCallbackHandle *callback_out)
{
    ob_handle handle;
    CUresult result = callbackFunc != NULL ? ob_tool_begin(thread) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        result = ob_tool_finish(ob_listener_add(thread, callbackFunc, NULL, 0, userData, &handle));
    if (result == CUDA_SUCCESS && callback_out != NULL)
        *callback_out = ob_pointer_to(handle);
    return result;
}

CUresult ob_cuLogsUnregisterCallback(ob_thread *thread, CUlogsCallbackHandle callback)
{
    CUresult result = ob_tool_begin(thread);
    return result == CUDA_SUCCESS ? ob_tool_finish(ob_listener_remove(thread, ob_handle_of(callback), true, 0))
                                  : result;
}

CUresult ob_cuLogsCurrent(ob_thread *thread, CUlogIterator *iterator_out, unsigned int flags)
{
    CUresult result = ob_tool_begin(thread);
    return result == CUDA_SUCCESS ? ob_tool_finish(ob_call_cuLogsCurrent(thread, iterator_out, flags)) : result;
}

/* Leaves at most `*size` bytes, the NUL included, in the thread's scratch buffer. */
static CUresult dump_log(ob_thread *thread, CUlogIterator *iterator, size_t *size, unsigned flags, const char **text)
{
    ob_buffer_reset(&thread->scratch);
    char *buffer = (char *)ob_buffer_extend(&thread->scratch, OB_MAX_LOG_DUMP);
    CUresult result = buffer != NULL ? ob_tool_begin(thread) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result != CUDA_SUCCESS)
        return result;
    size_t room = *size = ob_min(*size, OB_MAX_LOG_DUMP);
    result = ob_tool_finish(ob_call_obLogsDump(thread, iterator, buffer, size, flags));
    *text = buffer;
    return *size <= room ? result : ob_session_refuse_reply(thread->session);
}

CUresult ob_cuLogsDumpToMemory(ob_thread *thread, CUlogIterator *iterator, char *buffer, size_t *size,
                               unsigned int flags)
{
    if (buffer == NULL || size == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    const char *text = NULL;
    size_t room = *size;
    CUresult result = dump_log(thread, iterator, size, flags, &text);
    if (result == CUDA_SUCCESS)
        snprintf(buffer, ob_min(room, OB_MAX_LOG_DUMP), "%.*s", (int)*size, text);
    return result;
}

CUresult ob_cuLogsDumpToFile(ob_thread *thread, CUlogIterator *iterator, const char *pathToFile, unsigned int flags)
{
    FILE *file = pathToFile != NULL && flags == 0 ? fopen(pathToFile, "we") : NULL;
    if (file == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    const char *text = NULL;
    size_t size = OB_MAX_LOG_DUMP;
    CUresult result = dump_log(thread, iterator, &size, flags, &text);
    bool written = result != CUDA_SUCCESS || fwrite(text, 1, size, file) == size;
    return fclose(file) == 0 && written ? result : CUDA_ERROR_OPERATING_SYSTEM;
}
