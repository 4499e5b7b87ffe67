#include "client/transfer/box_transfer.h"

#include <stdlib.h>

#include "client/memory/host_memory.h"
#include "client/memory/order.h"
#include "client/model/host_call.h"
#include "client/session/interrupt.h"
#include "client/session/parcel.h"
#include "client/session/transfer_progress.h"
#include "client/transfer/parcel_upload.h"
#include "generated/client_calls.h"
#include "protocol/cuda/box.h"

/* A box cut into whole layers, or else whole rows, or else parts of rows. */
typedef struct pieces {
    const ob_box *whole;
    size_t width, height, depth; /* of a full piece */
    size_t across, down, left;
} pieces;

static size_t count_of(size_t whole, size_t part)
{
    return (whole + part - 1) / part;
}

static size_t as_many_as_fit(size_t wanted, size_t room)
{
    return ob_max(ob_min(wanted, room), 1);
}

static pieces cut(const ob_box *box, size_t limit)
{
    pieces cuts = {.whole = box, .width = as_many_as_fit(box->width, limit)};
    cuts.height = as_many_as_fit(box->height, limit / cuts.width);
    cuts.depth = cuts.height == box->height ? as_many_as_fit(box->depth, limit / cuts.width / cuts.height) : 1;
    cuts.across = count_of(box->width, cuts.width);
    cuts.down = count_of(box->height, cuts.height);
    cuts.left = cuts.across * cuts.down * count_of(box->depth, cuts.depth);
    return cuts;
}

static void shift(ob_box_end *end, size_t x, size_t y, size_t z)
{
    end->x += x;
    end->y += y;
    end->z += z;
}

/* The far corner comes first, so that a box that runs out of bounds is refused before any of it is copied. */
static bool next_piece(pieces *cuts, ob_box *piece)
{
    if (cuts->left == 0)
        return false;
    size_t number = --cuts->left, row = number / cuts->across;
    size_t x = number % cuts->across * cuts->width, y = row % cuts->down * cuts->height;
    size_t z = row / cuts->down * cuts->depth;
    *piece = *cuts->whole;
    shift(&piece->from, x, y, z);
    shift(&piece->to, x, y, z);
    piece->width = ob_min(cuts->width, piece->width - x);
    piece->height = ob_min(cuts->height, piece->height - y);
    piece->depth = ob_min(cuts->depth, piece->depth - z);
    return true;
}

void ob_box_move(const ob_box *box)
{
    uint64_t to = ob_box_start(&box->to), from = ob_box_start(&box->from);
    for (size_t z = 0; z < box->depth; z++)
        for (size_t y = 0; y < box->height; y++)
            memmove(ob_pointer_to(to + (z * box->to.height + y) * box->to.pitch),
                    ob_pointer_to(from + (z * box->from.height + y) * box->from.pitch), box->width);
}

/* The rows of a piece, without what lies between them. */
typedef struct packing {
    ob_box box;
    uint8_t bytes[];
} packing;

static packing *plan_packing(const ob_box *piece)
{
    packing *plan = malloc(sizeof *plan + ob_box_size(piece));
    if (plan == NULL)
        return NULL;
    plan->box = *piece;
    plan->box.to = (ob_box_end){
        .type = CU_MEMORYTYPE_HOST, .host = ob_handle_of(plan->bytes), .pitch = piece->width, .height = piece->height};
    return plan;
}

static void pack(void *plan)
{
    ob_box_move(&((const packing *)plan)->box);
}

static CUresult upload_late(ob_thread *thread, const ob_box_copy *copy, const ob_box *piece)
{
    packing *plan = plan_packing(piece);
    if (plan == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    uint64_t id;
    ob_host_call fetch = {
        .function = pack, .data = plan, .bytes = plan->bytes, .size = ob_box_size(piece), .owns_data = true};
    CUresult result = ob_host_call_add(thread, &fetch, &id);
    if (result != CUDA_SUCCESS)
        free(plan);
    else if ((result = ob_submit_obBoxUploadLater(thread, copy->how, piece, copy->kind, copy->stream->handle, id)) !=
             CUDA_SUCCESS)
        ob_host_call_remove(id);
    return result;
}

/* Sets `*is_sent` if the piece gains by being a parcel. */
static CUresult try_parcel(ob_thread *thread, const ob_box_copy *copy, const ob_box *piece, const void *bytes,
                           bool *is_sent)
{
    ob_parcels *parcels = thread->session->parcels;
    ob_handle stream = ob_handle_of(copy->stream->handle);
    bool is_pinned = copy->from.kind == OB_PLACE_PINNED;
    bool background = ob_parcel_upload_suits_background(thread, copy->stream, is_pinned);
    ob_parcel_plan plan;
    if ((is_pinned && !ob_parcels_are_moving(parcels, background)) ||
        !ob_parcel_plan_upload(parcels, bytes, ob_box_size(piece), ob_box_size(&copy->box), &plan))
        return CUDA_SUCCESS;
    plan.poster = thread;
    plan.stream = background ? stream : 0;
    CUresult result = ob_stream_note_work(
        copy->stream, 0,
        ob_submit_obBoxUploadParcel(thread, OB_POST, piece, copy->kind, plan.size, stream, background));
    *is_sent = result == CUDA_SUCCESS;
    return *is_sent ? ob_parcel_send(parcels, &plan) : result;
}

static CUresult upload_now(ob_thread *thread, const ob_box_copy *copy, const ob_box *piece, bool *is_parcel)
{
    size_t size = ob_box_size(piece);
    const void *bytes = ob_pointer_to(ob_box_start(&piece->from));
    packing *plan = NULL;
    if (ob_box_span(piece, &piece->from) != size) {
        if ((plan = plan_packing(piece)) == NULL)
            return CUDA_ERROR_OUT_OF_MEMORY;
        pack(plan);
        bytes = plan->bytes;
    }
    CUresult result = piece->to.type != CU_MEMORYTYPE_ARRAY ? ob_host_memory_scan(thread, bytes, size) : CUDA_SUCCESS;
    if (result == CUDA_SUCCESS && copy->how == OB_POST && ob_box_size(&copy->box) >= OB_PARCEL_MIN_UPLOAD)
        result = try_parcel(thread, copy, piece, bytes, is_parcel);
    if (result == CUDA_SUCCESS && !*is_parcel)
        result = ob_submit_obBoxUpload(thread, copy->how, piece, copy->kind, bytes, size, copy->stream->handle);
    free(plan);
    return result;
}

CUresult ob_box_upload(ob_thread *thread, const ob_box_copy *copy)
{
    bool late = ob_place_may_change(thread, &copy->from, copy->stream);
    CUresult result = ob_order_before_write(thread, copy->stream, copy->to.range, ob_box_size(&copy->box));
    if (result == CUDA_SUCCESS && late &&
        !copy->to.sure) { /* the fetch would be queued before the driver could refuse the copy */
        result = ob_stream_synchronize(thread, copy->stream);
        late = false;
    }
    pieces cuts = cut(&copy->box, late ? OB_COPY_LATE_PIECE : OB_COPY_PIECE);
    size_t unsent = ob_box_size(&copy->box);
    bool is_followed = unsent >= OB_PARCEL_MIN_UPLOAD;
    uint64_t abandonments = ob_abandonments;
    if (is_followed)
        ob_transfer_expect(OB_UP, unsent);
    for (ob_box piece; result == CUDA_SUCCESS && abandonments == ob_abandonments && next_piece(&cuts, &piece);) {
        ob_commands_catch_up(thread);
        bool is_parcel = false;
        result = late ? upload_late(thread, copy, &piece) : upload_now(thread, copy, &piece, &is_parcel);
        unsent -= ob_box_size(&piece);
        if (!is_parcel)
            result = ob_stream_note_work(copy->stream, 0, result);
        if (is_followed && !is_parcel)
            ob_transfer_advance(OB_UP, ob_box_size(&piece));
    }
    if (is_followed && unsent > 0)
        ob_transfer_advance(OB_UP, unsent);
    return abandonments == ob_abandonments ? result : ob_interrupt_fail(thread);
}

CUresult ob_box_download(ob_thread *thread, const ob_box_copy *copy, _Atomic unsigned *pending)
{
    ob_stream *stream = copy->stream;
    pieces cuts = cut(&copy->box, OB_COPY_PIECE);
    CUresult result = CUDA_SUCCESS;
    ob_ticket_terms common = ob_order_download_terms(thread, stream, copy->to.range, pending);
    common.may_land_early = false;
    for (ob_box piece; result == CUDA_SUCCESS && next_piece(&cuts, &piece);) {
        ob_ticket_terms terms = common;
        terms.to = ob_pointer_to(ob_box_start(&piece.to));
        terms.size = ob_box_size(&piece);
        if (ob_box_span(&piece, &piece.to) != terms.size) {
            terms.row_size = piece.width;
            terms.pitch = piece.to.pitch;
            terms.rows = piece.height;
            terms.layer_pitch = piece.to.pitch * piece.to.height;
        }
        ob_ticket ticket = 0;
        if ((result = ob_ticket_issue(thread, &terms, &ticket)) == CUDA_SUCCESS)
            result = ob_submit_obBoxDownload(thread, copy->how, &piece, copy->kind, stream->handle, ticket);
        result = ob_stream_note_work(stream, copy->how == OB_POST ? ticket : 0, result);
        if (result != CUDA_SUCCESS)
            ob_ticket_close(ticket);
    }
    return result == CUDA_SUCCESS ? ob_order_after_download(thread, stream, copy->to.range, &common) : result;
}
