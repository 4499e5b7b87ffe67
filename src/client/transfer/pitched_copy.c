#include "client/transfer/pitched_copy.h"

#include "client/graph/graph_nodes.h"
#include "client/memory/array.h"
#include "client/memory/mirror.h"
#include "client/memory/order.h"
#include "client/model/capture.h"
#include "client/model/device.h"
#include "client/model/memo.h"
#include "client/transfer/download.h"
#include "generated/client_calls.h"
#include "protocol/cuda/box.h"

/* Whether the rows and layers lie as cuda.h demands. A 3D copy must keep within a pitch or a height that it gives, even
 * with a single row or layer. */
static bool is_laid_out(const ob_box_copy *copy, const ob_box_end *end, const ob_context *context)
{
    const ob_box *box = &copy->box;
    size_t max_pitch = (size_t)ob_device_attribute(context->facts.device, CU_DEVICE_ATTRIBUTE_MAX_PITCH);
    bool has_rows = box->height > 1 || box->depth > 1;
    bool pitch_binds = has_rows || (copy->kind != OB_BOX_2D && end->pitch != 0);
    bool height_binds = box->depth > 1 || end->height != 0;
    return end->level == 0 && (!has_rows || end->pitch <= max_pitch) &&
           (!pitch_binds || (end->x <= end->pitch && box->width <= end->pitch - end->x)) &&
           (!height_binds || (end->y <= end->height && box->height <= end->height - end->y));
}

/* Whether the driver's word is needed on what cuda.h demands even of a single row or layer, or leaves open. */
static bool is_debatable(const ob_box *box, const ob_box_end *given, const ob_box_end *specified)
{
    return given->pitch != specified->pitch || given->height != specified->height || given->pitch > INT32_MAX ||
           given->pitch < given->x + box->width || (given->height != 0 && given->height < given->y + box->height);
}

static bool has_fit_context(const ob_box_copy *copy, const ob_box_end *end)
{
    const ob_context *context = end->context != NULL ? ob_context_with_handle(ob_handle_of(end->context)) : NULL;
    return copy->kind == OB_BOX_PEER ? context != NULL && context->active : end->context == NULL;
}

static CUresult find_end(const ob_thread *thread, const ob_box_copy *copy, ob_box_end *end, ob_place *place)
{
    const ob_box *box = &copy->box;
    const ob_context *context = copy->stream->context;
    if (end->type == CU_MEMORYTYPE_ARRAY) {
        bool sure = end->level == 0 && has_fit_context(copy, end) && ob_array_accepts(box, end, context) != 0;
        *place = (ob_place){.kind = OB_PLACE_WORKER, .sure = sure};
        return CUDA_SUCCESS;
    }
    ob_box_end specified = *end;
    ob_box_specify(box, &specified);
    size_t span = ob_box_span(box, &specified);
    if (end->type < CU_MEMORYTYPE_HOST || end->type > CU_MEMORYTYPE_UNIFIED || ob_box_base(end) == 0 ||
        span >= OB_WIRE_TOO_LARGE || ob_place_find(thread, ob_box_start(&specified), span, place) != CUDA_SUCCESS ||
        (end->type == CU_MEMORYTYPE_DEVICE && place->kind == OB_PLACE_PAGEABLE))
        return CUDA_ERROR_INVALID_VALUE;
    bool laid_out = is_laid_out(copy, &specified, context);
    if (ob_place_is_host(place)) {
        *end = specified;
        return laid_out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; /* the driver may never see this end */
    }
    place->sure = place->sure && laid_out && has_fit_context(copy, end) && !is_debatable(box, end, &specified);
    return CUDA_SUCCESS;
}

CUresult ob_box_copy_plan(const ob_thread *thread, ob_box_copy *copy)
{
    ob_box *box = &copy->box;
    if (ob_box_is_empty(box))
        return CUDA_SUCCESS;
    CUresult result = find_end(thread, copy, &box->to, &copy->to);
    if (result == CUDA_SUCCESS)
        result = ob_range_is_read_only(copy->to.range) ? CUDA_ERROR_INVALID_VALUE
                                                       : find_end(thread, copy, &box->from, &copy->from);
    if (result == CUDA_SUCCESS && box->to.type == CU_MEMORYTYPE_ARRAY && box->from.type == CU_MEMORYTYPE_ARRAY)
        copy->to.sure &= ob_array_accepts(box, &box->to, copy->stream->context) ==
                         ob_array_accepts(box, &box->from, copy->stream->context);
    return result;
}

static CUresult share_end(ob_thread *thread, const ob_box_end *end, ob_place *place)
{
    return end->type != CU_MEMORYTYPE_ARRAY ? ob_place_share(thread, place) : CUDA_SUCCESS;
}

static uint64_t alignment_of(const ob_box_end *end)
{
    enum { WIDEST = 512 };
    uint64_t bits = end->type == CU_MEMORYTYPE_ARRAY ? 0 : end->pitch | WIDEST;
    return bits & -bits;
}

/* The driver may refuse odd pitches within a device, so each kind of pair is posted only once it has succeeded. */
static CUresult copy_on_worker(ob_thread *thread, ob_box_copy *copy)
{
    ob_box *box = &copy->box;
    CUresult result = share_end(thread, &box->to, &copy->to);
    if (result == CUDA_SUCCESS)
        result = share_end(thread, &box->from, &copy->from);
    if (result == CUDA_SUCCESS && box->from.type != CU_MEMORYTYPE_ARRAY)
        result = ob_copy_keep_order(thread, copy->stream, &copy->from);
    if (result == CUDA_SUCCESS)
        result = ob_order_before_write(thread, copy->stream, copy->to.range, ob_box_size(box));
    if (result != CUDA_SUCCESS)
        return result;
    uint64_t sort[] = {copy->kind,
                       box->to.type,
                       box->from.type,
                       alignment_of(&box->to),
                       alignment_of(&box->from),
                       ob_handle_of(box->to.context),
                       ob_handle_of(box->from.context),
                       ob_capture_includes(copy->stream)};
    uint64_t hash = ob_hash(OB_OP_obBoxCopy, sort, sizeof sort);
    ob_how how = ob_stream_how(copy->stream, copy->to.sure && copy->from.sure && ob_memo_is_proven(thread, hash));
    result = ob_submit_obBoxCopy(thread, how, box, copy->kind, copy->stream->handle);
    if (result == CUDA_SUCCESS && how == OB_WAIT)
        ob_memo_prove(thread, hash);
    return ob_stream_note_work(copy->stream, 0, result);
}

static CUresult copy_on_host(ob_thread *thread, const ob_box_copy *copy)
{
    CUresult result = ob_stream_synchronize(thread, copy->stream);
    if (result != CUDA_SUCCESS)
        return result;
    ob_pause();
    ob_box_move(&copy->box);
    ob_resume();
    return CUDA_SUCCESS;
}

static CUresult download_and_wait(ob_thread *thread, const ob_box_copy *copy)
{
    _Atomic unsigned pending = 0;
    CUresult result = ob_box_download(thread, copy, &pending);
    return ob_download_await(thread, copy->stream, &pending, result);
}

static CUresult download_to_pinned(ob_thread *thread, const ob_box_copy *copy)
{
    const ob_range *target = copy->to.range;
    bool is_followed = ob_mirror_begin_download(thread, target);
    CUresult result = ob_box_download(thread, copy, &ob_range_use_by(thread, target)->pending_downloads);
    return ob_mirror_end_download(thread, target, is_followed, result);
}

static bool is_one_run(const ob_box *box, const ob_box_end *end, const ob_place *place)
{
    return end->type != CU_MEMORYTYPE_ARRAY && place->sure && ob_box_span(box, end) == ob_box_size(box);
}

static CUresult capture_pageable(ob_thread *thread, const ob_box_copy *copy)
{
    /* The driver captures no peer copy, and cannot be shown this one's address. A synchronize is refused in the same
     * way. */
    if (copy->kind == OB_BOX_PEER)
        return ob_call_cuStreamSynchronize(thread, copy->stream->handle);
    return ob_graph_capture_copy(thread, copy->stream, &copy->box.plain);
}

CUresult ob_box_copy_run(ob_thread *thread, ob_box_copy *copy, bool blocking)
{
    ob_stream *stream = copy->stream;
    const ob_box *box = &copy->box;
    ob_place *to = &copy->to, *from = &copy->from;
    if (ob_box_is_empty(box))
        return CUDA_SUCCESS;
    if (ob_capture_includes(stream) && (to->kind == OB_PLACE_PAGEABLE || from->kind == OB_PLACE_PAGEABLE))
        return capture_pageable(thread, copy);
    if (ob_capture_includes(stream))
        return copy_on_worker(thread, copy);
    if (is_one_run(box, &box->to, to) && is_one_run(box, &box->from, from))
        return ob_copy_between(thread, stream, to, from, ob_box_size(box), blocking);

    bool waits = ob_copy_must_wait(thread, to, from, blocking);
    copy->how = ob_stream_how(stream, to->sure && from->sure);
    if (ob_place_is_host(to) && ob_place_is_host(from))
        return ob_after_wait(thread, copy_on_host(thread, copy));
    if (!waits)
        ob_mirror_settle_target(thread, to);
    if (to->kind == OB_PLACE_PAGEABLE || (to->kind == OB_PLACE_PINNED && waits))
        return ob_after_wait(thread, download_and_wait(thread, copy));
    if (to->kind == OB_PLACE_PINNED)
        return download_to_pinned(thread, copy);
    CUresult result = from->kind == OB_PLACE_WORKER ? copy_on_worker(thread, copy) : ob_box_upload(thread, copy);
    return result == CUDA_SUCCESS && waits ? ob_after_wait(thread, ob_stream_synchronize(thread, stream)) : result;
}

CUresult ob_copy_3d(ob_thread *thread, const void *box, ob_box_call kind, CUstream handle, bool blocking)
{
    ob_box_copy copy = {.kind = kind};
    CUresult result = ob_stream_resolve(thread, handle, &copy.stream);
    if (result != CUDA_SUCCESS || box == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    memcpy(&copy.box, box, sizeof copy.box);
    result = ob_box_copy_plan(thread, &copy);
    return result == CUDA_SUCCESS ? ob_box_copy_run(thread, &copy, blocking) : result;
}

CUresult ob_copy_2d(ob_thread *thread, const CUDA_MEMCPY2D *flat, CUstream handle, bool blocking)
{
    return ob_copy_3d(thread, flat != NULL ? &(CUDA_MEMCPY3D){OB_BOX_FLAT_MEMBERS(*flat), .Depth = 1} : NULL, OB_BOX_2D,
                      handle, blocking);
}

CUresult ob_copy_row(ob_thread *thread, ob_box_end to, ob_box_end from, size_t size, CUstream handle, bool blocking)
{
    to.pitch = from.pitch = size;
    return ob_copy_3d(thread, &(ob_box){.to = to, .from = from, .width = size, .height = 1, .depth = 1}, OB_BOX_2D,
                      handle, blocking);
}
