#include "client/transfer/copy.h"

#include <stdlib.h>

#include "client/graph/graph_nodes.h"
#include "client/memory/host_memory.h"
#include "client/memory/mirror.h"
#include "client/memory/order.h"
#include "client/memory/paging.h"
#include "client/model/backlog.h"
#include "client/model/capture.h"
#include "client/model/host_call.h"
#include "client/session/entry.h"
#include "client/session/interrupt.h"
#include "client/session/parcel.h"
#include "client/session/ring.h"
#include "client/session/tickets.h"
#include "client/session/transfer_progress.h"
#include "client/session/window.h"
#include "client/transfer/download.h"
#include "client/transfer/parcel_upload.h"
#include "client/transfer/read_ahead.h"
#include "generated/client_calls.h"

/* Up to here, copying pinned bytes into the ring is cheaper than a message of their own. */
enum { MAX_INLINE_PINNED = 32 << 10 };

enum { SHORT_SCAN = 1 << 20 };

/* OUTBOARD_TEST_COPY_PIECE, in KiB, is for finding the best. */
size_t ob_copy_piece_for(size_t size)
{
    enum { FEWEST_PIECES = 32, USUAL_LIMIT = 4 << 20 };
    static size_t forced = SIZE_MAX;
    if (forced == SIZE_MAX) {
        const char *text = getenv("OUTBOARD_TEST_COPY_PIECE");
        forced = text != NULL ? ob_min(strtoul(text, NULL, 10) << 10, OB_COPY_LARGEST_PIECE) : 0;
    }
    size_t piece = OB_COPY_PIECE;
    while (piece < USUAL_LIMIT && piece * FEWEST_PIECES < size)
        piece *= 2;
    return forced != 0 ? forced : piece;
}

static CUresult upload_late(ob_thread *thread, ob_stream *stream, ob_how how, uint64_t to, const uint8_t *from,
                            size_t size)
{
    uint64_t id;
    CUresult result = ob_host_call_add(thread, &(ob_host_call){.bytes = from, .size = size}, &id);
    if (result != CUDA_SUCCESS)
        return result;
    uint64_t diffs = ob_model_of(thread)->mirror_diffs_sent; /* before the bytes are read */
    result = size < OB_COPY_PIECE && ob_order_only_mirrors_make_late(thread, ob_range_at(ob_handle_of(from)))
                 ? ob_submit_obUploadUnlessStale(thread, how, to, from, size, stream->handle, id, diffs)
                 : ob_submit_obUploadLater(thread, how, to, size, stream->handle, id);
    if (result != CUDA_SUCCESS)
        ob_host_call_remove(id);
    return ob_stream_note_work(stream, 0, result);
}

/* With a ticket if `marked`: an event usually follows a pinned upload, and can then share its mark. */
static CUresult upload_piece(ob_thread *thread, ob_stream *stream, ob_how how, uint64_t to, const uint8_t *from,
                             size_t size, bool may_lend, bool marked)
{
    ob_ticket ticket = 0;
    CUresult result =
        marked ? ob_ticket_issue(thread, &(ob_ticket_terms){.context = stream->context}, &ticket) : CUDA_SUCCESS;
    bool lent = may_lend && size > MAX_INLINE_PINNED;
    if (result == CUDA_SUCCESS && lent)
        result = ob_command_lend_bulk(thread, from, size, ob_thread_call_context(thread));
    if (result == CUDA_SUCCESS)
        result = lent ? ob_submit_obUploadBulk(thread, how, to, size, stream->handle, ticket)
                      : ob_submit_obUpload(thread, how, to, from, size, stream->handle, ticket);
    return (how == OB_POST ? ob_stream_note_upload : ob_stream_note_work)(stream, ticket, result);
}

/* Nothing overtakes a late piece, so where other streams could go on, one takes only a moment to cross. */
static size_t late_piece_for(const ob_thread *thread, const ob_stream *stream)
{
    enum { PIECES_A_SECOND = 4 };
    if (!ob_parcel_upload_suits_background(thread, stream, true))
        return OB_COPY_LATE_PIECE;
    size_t crossing = (size_t)(ob_parcels_link_rate(thread->session->parcels) / PIECES_A_SECOND);
    return ob_min(ob_max(crossing / OB_COPY_PIECE, 1) * OB_COPY_PIECE, OB_COPY_LATE_PIECE);
}

/* For a piece that is neither a parcel nor a long loan, which count their own. */
static void note_progress(ob_thread *thread, size_t size)
{
    if (ob_transfer_is_shown())
        ob_commands_mark_progress(thread, size);
    else
        ob_transfer_advance(OB_UP, size);
}

/* Sets `*has_lent` if the link may still read the source. Stops, with success, once transfers are abandoned. */
static CUresult upload_pieces(ob_thread *thread, const ob_parcel_upload *whole, ob_how how, bool late, bool *has_lent)
{
    size_t size = whole->size, done = 0;
    uint64_t abandonments = ob_abandonments;
    bool tries_parcels = how == OB_POST && !late && (size >= OB_PARCEL_MIN_UPLOAD || whole->is_background);
    CUresult result = CUDA_SUCCESS;
    if (size >= OB_TRANSFER_MIN)
        ob_transfer_expect(OB_UP, size);
    for (size_t piece = 0; result == CUDA_SUCCESS && done < size && abandonments == ob_abandonments; done += piece) {
        if (tries_parcels) {
            bool is_stalled;
            if ((result = ob_parcel_upload_next(thread, whole, done, &piece, &is_stalled)) != CUDA_SUCCESS || piece > 0)
                continue;
            tries_parcels = is_stalled;
        }
        bool may_lend = how == OB_POST && !late && (whole->is_pinned || *has_lent || size - done > OB_COPY_PIECE);
        piece = ob_min(size - done, late                         ? late_piece_for(thread, whole->stream)
                                    : may_lend && !tries_parcels ? ob_copy_piece_for(size)
                                                                 : OB_COPY_PIECE);
        bool marked = whole->is_pinned && how == OB_POST && done + piece == size;
        const uint8_t *bytes = whole->bytes + done;
        result = late ? upload_late(thread, whole->stream, how, whole->to + done, bytes, piece)
                      : upload_piece(thread, whole->stream, how, whole->to + done, bytes, piece, may_lend, marked);
        *has_lent |= may_lend;
        if (size >= OB_TRANSFER_MIN && (!may_lend || piece < OB_TRANSFER_MIN || result != CUDA_SUCCESS))
            note_progress(thread, piece);
    }
    if (ob_unlikely(done < size && size >= OB_TRANSFER_MIN))
        ob_transfer_advance(OB_UP, size - done);
    return result;
}

/* A synchronize that is settled (backlog.h) says that an upload has arrived before it has. Such an upload can no longer
 * be abandoned, and holds up every thread's later commands. So it must be nearly over, and not a loader thread's. */
static bool may_go_unseen(const ob_thread *thread, const ob_parcel_upload *whole)
{
    return !whole->is_background ||
           (ob_thread_with_id(1) == NULL && ob_parcels_leave_soon(thread->session->parcels, true));
}

static CUresult upload(ob_thread *thread, ob_stream *stream, const ob_place *to, const ob_place *from, size_t size)
{
    ob_parcel_upload whole = {stream, to->address, ob_pointer_to(from->address), size, from->kind == OB_PLACE_PINNED,
                              false};
    bool scans_first = size <= SHORT_SCAN; /* else while the bytes leave */
    CUresult result = scans_first ? ob_host_memory_scan(thread, whole.bytes, size) : CUDA_SUCCESS;
    if (result == CUDA_SUCCESS)
        result = ob_order_before_write(thread, stream, to->range, size);
    if (result != CUDA_SUCCESS)
        return result;
    ob_parcels *parcels = thread->session->parcels;
    uint64_t abandonments = ob_abandonments, first_parcel = ob_parcels_next_serial(parcels);
    whole.is_background = size >= OB_TRANSFER_MIN && ob_parcel_upload_suits_background(thread, stream, whole.is_pinned);
    ob_host_scan scan = {0};
    if (!scans_first)
        ob_host_memory_begin_scan(thread, whole.bytes, size, &scan);
    bool has_lent = false;
    result = upload_pieces(thread, &whole, ob_stream_how(stream, to->sure), ob_place_may_change(thread, from, stream),
                           &has_lent);
    bool has_parcels = ob_parcels_next_serial(parcels) != first_parcel;
    bool is_unseen = !whole.is_pinned && !ob_place_makes_calls_wait(to) && may_go_unseen(thread, &whole);
    ob_backlog_note_upload(thread, stream, is_unseen && abandonments == ob_abandonments);
    bool flushes = has_lent && !whole.is_pinned; /* it is not kept */
    CUresult returned = flushes && scan.is_shared ? ob_commands_flush(thread) : CUDA_SUCCESS;
    if (!scans_first) {
        CUresult scanned =
            ob_host_memory_end_scan(thread, &scan, result == CUDA_SUCCESS && abandonments == ob_abandonments);
        result = result != CUDA_SUCCESS ? result : scanned;
    }
    if (flushes && !scan.is_shared)
        returned = ob_commands_flush(thread);
    if (has_parcels && is_unseen && !whole.is_background)
        ob_parcels_await_leaving(parcels);
    if (ob_unlikely(abandonments != ob_abandonments)) {
        thread->upload_stream = NULL;
        return ob_interrupt_fail(thread);
    }
    if (has_parcels && is_unseen)
        ob_parcels_promise(parcels, thread, first_parcel);
    return result != CUDA_SUCCESS ? result : returned;
}

/* NVIDIA's driver reads a small pinned source at once if the stream is idle, even though it follows busy ones through
 * the legacy stream. Small managed memory is pinned on the worker, and must not inherit that, so a mark goes first. */
CUresult ob_copy_keep_order(ob_thread *thread, const ob_stream *stream, const ob_place *from)
{
    bool is_managed = from->range != NULL && from->range->kind == OB_RANGE_MANAGED;
    if (!is_managed || ob_stream_implicit_work(stream) <= stream->context->synced || ob_stream_may_meet_capture(stream))
        return CUDA_SUCCESS;
    return ob_submit_obStreamMark(thread, OB_POST, stream->handle, 0);
}

static CUresult copy_on_worker(ob_thread *thread, ob_stream *stream, ob_place *to, ob_place *from, size_t size)
{
    CUresult result = ob_place_share(thread, to);
    if (result == CUDA_SUCCESS)
        result = ob_place_share(thread, from);
    if (result == CUDA_SUCCESS)
        result = ob_copy_keep_order(thread, stream, from);
    if (result == CUDA_SUCCESS)
        result = ob_order_before_write(thread, stream, to->range, size);
    if (result != CUDA_SUCCESS)
        return result;
    ob_how how = ob_stream_how(stream, to->sure && from->sure);
    bool captured = ob_capture_includes(stream);
    if (to->range != NULL && ob_range_is_host(to->range))
        ob_paging_expect(thread, to->address, size);
    uint64_t facts[] = {captured ? ob_place_form(to) : 0, captured ? ob_place_form(from) : 0, size};
    bool all_device = how == OB_POST && !ob_place_makes_calls_wait(to) && !ob_place_makes_calls_wait(from);
    result = all_device ? ob_submit_cuMemcpyDtoDAsync_v2(thread, how, to->address, from->address, size, stream->handle)
                        : ob_submit_cuMemcpyAsync(thread, how, to->address, from->address, size, stream->handle);
    ob_capture_explain(stream, result, facts, OB_COUNT(facts));
    return ob_stream_note_work(stream, 0, result);
}

static CUresult copy_on_host(ob_thread *thread, ob_stream *stream, const ob_place *to, const ob_place *from,
                             size_t size)
{
    CUresult result = ob_stream_synchronize(thread, stream);
    if (result != CUDA_SUCCESS)
        return result;
    ob_pause();
    memmove(ob_pointer_to(to->address), ob_pointer_to(from->address), size);
    ob_resume();
    return CUDA_SUCCESS;
}

static CUresult download_to_pinned(ob_thread *thread, ob_stream *stream, const ob_place *to, const ob_place *from,
                                   size_t size)
{
    bool is_followed = ob_mirror_begin_download(thread, to->range);
    CUresult result =
        ob_download_queue(thread, stream, to, from, size, &ob_range_use_by(thread, to->range)->pending_downloads);
    return ob_mirror_end_download(thread, to->range, is_followed, result);
}

bool ob_copy_must_wait(const ob_thread *thread, ob_place *to, const ob_place *from, bool blocking)
{
    bool waits = blocking && (ob_place_makes_calls_wait(to) || ob_place_makes_calls_wait(from));
    if (blocking && !waits && ob_model_of(thread)->shares_memory)
        to->sure = false; /* so it is not posted */
    ob_model_of(thread)->synchronizations += waits;
    return waits;
}

CUresult ob_copy_between(ob_thread *thread, ob_stream *stream, ob_place *to, ob_place *from, size_t size, bool blocking)
{
    if (ob_unlikely(ob_range_is_read_only(to->range)))
        return CUDA_ERROR_INVALID_VALUE;
    if (ob_capture_includes(stream) && (to->kind == OB_PLACE_PAGEABLE || from->kind == OB_PLACE_PAGEABLE)) {
        ob_box run = {{{.type = CU_MEMORYTYPE_UNIFIED, .device = from->address},
                       {.type = CU_MEMORYTYPE_UNIFIED, .device = to->address},
                       size,
                       1,
                       1}};
        return ob_graph_capture_copy(thread, stream, &run.plain);
    }
    if (ob_capture_includes(stream))
        return copy_on_worker(thread, stream, to, from, size);
    ob_paging_catch_up(thread);
    bool waits = ob_copy_must_wait(thread, to, from, blocking);
    ob_model_of(thread)->reads += from->kind == OB_PLACE_WORKER && to->kind != OB_PLACE_WORKER;
    if (ob_place_is_host(to) && ob_place_is_host(from))
        return ob_after_wait(thread, copy_on_host(thread, stream, to, from, size));
    if (!waits)
        ob_mirror_settle_target(thread, to);
    if (to->kind != OB_PLACE_WORKER && ob_read_ahead_serve(thread, stream, to, from, size, waits))
        return ob_after_wait(thread, CUDA_SUCCESS);
    if (to->kind == OB_PLACE_PAGEABLE || (to->kind == OB_PLACE_PINNED && waits))
        return ob_after_wait(thread, ob_download_and_wait(thread, stream, to, from, size));
    if (to->kind == OB_PLACE_PINNED)
        return download_to_pinned(thread, stream, to, from, size);
    CUresult result = from->kind == OB_PLACE_WORKER ? copy_on_worker(thread, stream, to, from, size)
                                                    : upload(thread, stream, to, from, size);
    return result == CUDA_SUCCESS && waits ? ob_after_wait(thread, ob_stream_finish_upload(thread, stream)) : result;
}

CUresult ob_copy(ob_thread *thread, uint64_t to, uint64_t from, size_t size, CUstream handle, bool blocking,
                 unsigned required)
{
    ob_stream *stream;
    ob_place target, source;
    CUresult result = ob_stream_resolve(thread, handle, &stream);
    if (result != CUDA_SUCCESS || size == 0)
        return result;
    if (ob_place_find(thread, to, size, &target) != CUDA_SUCCESS ||
        ob_place_find(thread, from, size, &source) != CUDA_SUCCESS ||
        ((required & OB_TO_DEVICE) && target.kind == OB_PLACE_PAGEABLE) ||
        ((required & OB_FROM_DEVICE) && source.kind == OB_PLACE_PAGEABLE))
        return CUDA_ERROR_INVALID_VALUE;
    return ob_copy_between(thread, stream, &target, &source, size, blocking);
}
