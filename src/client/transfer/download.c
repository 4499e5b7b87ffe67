#include "client/transfer/download.h"

#include "client/memory/order.h"
#include "client/session/ring.h"
#include "client/session/tickets.h"
#include "client/transfer/copy.h"
#include "generated/client_calls.h"

CUresult ob_download_queue(ob_thread *thread, ob_stream *stream, const ob_place *to, const ob_place *from, size_t size,
                           _Atomic unsigned *pending)
{
    ob_how how = ob_stream_how(stream, from->sure);
    ob_ring_linger(&thread->session->ring);
    CUresult result = CUDA_SUCCESS;
    ob_ticket_terms terms = ob_order_download_terms(thread, stream, to->range, pending);
    for (size_t done = 0; result == CUDA_SUCCESS && done < size; done += terms.size) {
        terms.to = ob_pointer_to(to->address + done);
        terms.size = ob_min(size - done, ob_copy_piece_for(size));
        ob_ticket ticket = 0;
        if ((result = ob_ticket_issue(thread, &terms, &ticket)) == CUDA_SUCCESS)
            result = ob_submit_obDownload(thread, how, from->address + done, terms.size, stream->handle, ticket);
        result = ob_stream_note_work(stream, how == OB_POST ? ticket : 0, result);
        if (result != CUDA_SUCCESS)
            ob_ticket_close(ticket);
        if (!terms.may_land_early) { /* the pieces of one copy have no order */
            terms.may_land_early = true;
            terms.lands_after = ticket;
        }
    }
    return result == CUDA_SUCCESS ? ob_order_after_download(thread, stream, to->range, &terms) : result;
}

CUresult ob_download_await(ob_thread *thread, ob_stream *stream, _Atomic unsigned *pending, CUresult result)
{
    if (result == CUDA_SUCCESS)
        result = ob_stream_synchronize(thread, stream);
    CUresult landed = ob_ticket_await_all(thread, pending); /* after a failure too: the memory is only lent */
    return result != CUDA_SUCCESS ? result : landed;
}

CUresult ob_download_and_wait(ob_thread *thread, ob_stream *stream, const ob_place *to, const ob_place *from,
                              size_t size)
{
    if (size <= OB_COPY_PIECE) {
        uint64_t until = ob_stream_latest_work();
        CUresult result =
            ob_call_obDownloadNow(thread, ob_pointer_to(to->address), from->address, size, stream->handle);
        if (result == CUDA_SUCCESS)
            ob_stream_note_synced(stream, until);
        return result;
    }
    _Atomic unsigned pending = 0;
    CUresult result = ob_download_queue(thread, stream, to, from, size, &pending);
    return ob_download_await(thread, stream, &pending, result);
}
