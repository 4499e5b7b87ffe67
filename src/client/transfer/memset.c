#include "client/transfer/memset.h"

#include "client/memory/order.h"
#include "client/model/capture.h"
#include "client/transfer/copy.h"
#include "generated/client_calls.h"

/* Every memset is a rectangle of elements; a plain one has one row. */
typedef struct fill {
    CUdeviceptr to;
    unsigned value;
    size_t element, width; /* bytes in an element, elements in a row */
    bool pitched;
    size_t pitch, height;
} fill;

static CUresult submit(ob_thread *thread, ob_how how, const fill *f, CUstream stream)
{
    unsigned char byte = (unsigned char)f->value;
    unsigned short half = (unsigned short)f->value;
    if (!f->pitched)
        return f->element == 1   ? ob_submit_cuMemsetD8Async(thread, how, f->to, byte, f->width, stream)
               : f->element == 2 ? ob_submit_cuMemsetD16Async(thread, how, f->to, half, f->width, stream)
                                 : ob_submit_cuMemsetD32Async(thread, how, f->to, f->value, f->width, stream);
    if (f->element == 1)
        return ob_submit_cuMemsetD2D8Async(thread, how, f->to, f->pitch, byte, f->width, f->height, stream);
    if (f->element == 2)
        return ob_submit_cuMemsetD2D16Async(thread, how, f->to, f->pitch, half, f->width, f->height, stream);
    return ob_submit_cuMemsetD2D32Async(thread, how, f->to, f->pitch, f->value, f->width, f->height, stream);
}

static CUresult run(ob_thread *thread, const fill *f, CUstream handle, bool blocking)
{
    ob_stream *stream;
    CUresult result = ob_stream_resolve(thread, handle, &stream);
    if (result != CUDA_SUCCESS || f->width == 0 || f->height == 0)
        return result;
    size_t row = ob_array_size(f->width, f->element);
    size_t span = row + (f->pitch > 0 ? ob_array_size(f->height - 1, f->pitch) : 0);
    ob_place place;
    if (ob_place_find(thread, f->to, span, &place) != CUDA_SUCCESS || place.kind == OB_PLACE_PAGEABLE)
        return CUDA_ERROR_INVALID_VALUE;
    if ((result = ob_place_share(thread, &place)) != CUDA_SUCCESS ||
        (result = ob_order_before_write(thread, stream, place.range, span)) != CUDA_SUCCESS)
        return result;

    bool sure = place.sure && !(blocking && ob_model_of(thread)->shares_memory) &&
                (f->to | f->pitch) % f->element == 0 && (!f->pitched || (f->pitch >= row && f->pitch <= INT32_MAX));
    bool waits = blocking && ob_place_makes_calls_wait(&place) && !ob_capture_includes(stream);
    uint64_t facts[] = {ob_capture_includes(stream) ? ob_place_form(&place) : 0, f->element, f->width, f->height,
                        f->pitch + 1};
    result = submit(thread, ob_stream_how(stream, sure), f, stream->handle);
    ob_capture_explain(stream, result, facts, OB_COUNT(facts));
    result = ob_stream_note_work(stream, 0, result);
    ob_model_of(thread)->synchronizations += waits;
    return result == CUDA_SUCCESS && waits ? ob_after_wait(thread, ob_stream_synchronize(thread, stream)) : result;
}

CUresult ob_memset(ob_thread *thread, CUdeviceptr to, unsigned value, size_t element, size_t count, CUstream stream,
                   bool blocking)
{
    return run(thread, &(fill){to, value, element, count, false, 0, 1}, stream, blocking);
}

CUresult ob_memset_rows(ob_thread *thread, CUdeviceptr to, size_t pitch, unsigned value, size_t element, size_t width,
                        size_t height, CUstream stream, bool blocking)
{
    return run(thread, &(fill){to, value, element, width, true, pitch, height}, stream, blocking);
}
