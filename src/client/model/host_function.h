/* The program's host functions and stream callbacks. Holding a stream while one runs here costs it a round trip, so a
 * non-blocking stream is left unheld until something is ordered after the function. The caller holds the client's
 * lock. */
#pragma once

#include "client/model/host_call.h"
#include "client/model/stream.h"

static inline bool ob_host_function_is_unheld(const ob_stream *stream)
{
    return stream->unheld.le_prev != NULL;
}

CUresult ob_host_function_queue(ob_thread *thread, ob_stream *stream, ob_host_call call);

/* Holds the stream for a host function that does nothing. */
CUresult ob_host_function_visit(ob_thread *thread, ob_stream *stream);

/* Makes all later work in an unheld stream wait for its host functions. */
CUresult ob_host_function_hold(ob_thread *thread, ob_stream *stream);

/* The same for every stream: before a call that may wait for whole contexts. A hold counts as work, so a wait
 * that notes what it has covered holds first. */
CUresult ob_host_function_hold_all(ob_thread *thread);

/* Call before a stream's record is freed. */
void ob_host_function_forget(ob_stream *stream);
