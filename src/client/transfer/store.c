/* The entry through which the tensor store's library has this session's worker do its CUDA copies. */
#include "client/model/capture.h"
#include "client/model/visit.h"
#include "client/session/entry.h"
#include "client/transfer/copy.h"
#include "generated/client_calls.h"
#include "protocol/store_side_channel.h"

static CUresult copy(ob_thread *thread, const uint8_t *channel, const ob_device_run *runs, size_t count, bool to_device,
                     CUstream handle)
{
    ob_stream *stream;
    CUresult result = ob_stream_resolve(thread, handle, &stream);
    if (result != CUDA_SUCCESS)
        return result;
    if (ob_capture_includes(stream))
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    /* Before any is written, so that a refusal leaves them all as they were. */
    for (size_t i = 0; i < count; i++) {
        ob_place place;
        if (ob_place_find(thread, runs[i].address, runs[i].size, &place) != CUDA_SUCCESS ||
            place.kind != OB_PLACE_WORKER)
            return CUDA_ERROR_INVALID_VALUE;
    }
    result = ob_call_obStoreCopy(thread, channel, (const uint64_t *)runs, 2 * count, to_device, stream->handle);
    return count > 0 ? ob_after_wait(thread, result) : result;
}

int outboard_store_copy(const ob_side_channel_name *name, const ob_side_channel_token *token, const ob_device_run *runs,
                        size_t count, int to_device, void *stream)
{
    uint8_t channel[OB_SIDE_CHANNEL_SIZE];
    _Static_assert(sizeof channel == sizeof *name + sizeof *token, "a name and a token");
    memcpy(mempcpy(channel, name, sizeof *name), token, sizeof *token);
    ob_thread *thread = ob_enter(OB_OP_obStoreCopy);
    if (thread == NULL)
        return ob_entry_refusal();
    ob_lock();
    const ob_stream *named = ob_record_find(OB_HANDLE_CUstream, stream);
    const ob_context *context = named != NULL ? named->context : thread->current;
    ob_visit before = ob_visit_begin(thread, context != NULL ? context->session : thread->session);
    CUresult result = copy(thread, channel, runs, count, to_device, stream);
    ob_unlock();
    return ob_leave(thread, ob_visit_end(thread, before, result));
}
