#include "client/several/copy.h"

#include "client/several/relay.h"

/* An empty copy between peers may name another server's context, which this one would refuse. */
static bool is_away(const ob_box *box, const ob_box_end *end, const ob_session *session)
{
    return ob_sessions_are_apart(ob_box_is_empty(box) ? ob_session_of(end->context) : ob_session_holding(end), session);
}

bool ob_copy_crosses(const ob_thread *thread, const ob_box *box, CUstream stream)
{
    const ob_session *session = ob_session_of_stream(thread, stream);
    return is_away(box, &box->to, session) || is_away(box, &box->from, session);
}

static bool is_linear(const ob_box *box)
{
    return box->height == 1 && box->depth == 1 && box->to.type != CU_MEMORYTYPE_ARRAY &&
           box->from.type != CU_MEMORYTYPE_ARRAY;
}

static CUresult copy_in_detour(ob_box box, ob_queue queue, ob_session *session, const ob_box_end *end)
{
    ob_detour detour;
    CUresult result =
        ob_detour_begin_on(&detour, queue, session, end->type != CU_MEMORYTYPE_ARRAY ? ob_box_base(end) : 0);
    if (result != CUDA_SUCCESS)
        return result;
    box.to.context = box.from.context = NULL;
    CUstream stream = detour.side.stream;
    return ob_detour_end(&detour, is_linear(&box)
                                      ? cuMemcpyAsync(ob_box_start(&box.to), ob_box_start(&box.from), box.width, stream)
                                      : cuMemcpy3DAsync_v2(&box.plain, stream));
}

static CUresult copy_in_queue(const ob_box *box, ob_queue queue)
{
    ob_session *to = ob_session_holding(&box->to), *from = ob_session_holding(&box->from);
    if (to != from && to != NULL && from != NULL)
        return ob_relay(*box, queue);
    return to != NULL ? copy_in_detour(*box, queue, to, &box->to) : copy_in_detour(*box, queue, from, &box->from);
}

/* The legacy stream of the context that has this end, or `otherwise`. */
static ob_queue legacy_queue(const ob_box_end *end, ob_queue otherwise)
{
    CUcontext context = end->context;
    if (context == NULL && end->type != CU_MEMORYTYPE_ARRAY && ob_session_holding(end) != NULL)
        cuPointerGetAttribute(&context, CU_POINTER_ATTRIBUTE_CONTEXT, ob_box_base(end));
    const ob_context *any = context == NULL ? ob_context_on(ob_session_holding(end)) : NULL;
    if (any != NULL)
        context = ob_pointer_to(any->node.id);
    return context != NULL ? (ob_queue){context, CU_STREAM_LEGACY} : otherwise;
}

/* As between peers, a copy without Async is ordered in the contexts of both ends too, and the caller waits for it only
 * if one end is host memory. */
CUresult ob_copy_across(const ob_box *box, CUstream stream, bool blocking)
{
    if (ob_box_is_empty(box))
        return cuMemcpyAsync(0, 0, 0, stream);
    ob_queue queue;
    CUresult result = ob_queue_of(stream, &queue);
    if (result != CUDA_SUCCESS || !blocking)
        return result == CUDA_SUCCESS ? copy_in_queue(box, queue) : result;
    ob_queue ends[] = {legacy_queue(&box->to, queue), legacy_queue(&box->from, queue)};
    for (size_t i = 0; result == CUDA_SUCCESS && i < OB_COUNT(ends); i++)
        result = ob_queue_order(queue, ends[i]);
    if (result == CUDA_SUCCESS)
        result = copy_in_queue(box, queue);
    if (ob_session_holding(&box->to) == NULL || ob_session_holding(&box->from) == NULL)
        return result == CUDA_SUCCESS ? cuStreamSynchronize(stream) : result;
    for (size_t i = 0; result == CUDA_SUCCESS && i < OB_COUNT(ends); i++)
        result = ob_queue_order(ends[i], queue);
    return result;
}

CUresult ob_copy_batch_across(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes, size_t count,
                              const CUmemcpyAttributes *attributes, size_t attribute_count, size_t *failed,
                              CUstream stream)
{
    if (to == NULL || from == NULL || sizes == NULL || attributes == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < count; i++) {
        CUresult result = cuMemcpyAsync(to[i], from[i], sizes[i], stream);
        if (result != CUDA_SUCCESS && failed != NULL)
            *failed = i;
        if (result != CUDA_SUCCESS)
            return result;
    }
    for (size_t i = 0; i < attribute_count; i++)
        if (attributes[i].srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL)
            return cuStreamSynchronize(stream);
    return CUDA_SUCCESS;
}
