/* Tells the client how far its streams have run. A stream shows that by writing a word of pinned memory, so watching
 * takes no driver call and cannot be held up by one. */
#pragma once

#include "server/core/staging.h"

bool ob_progress_start(void);

/* Takes over `lease`, for work that was just queued on `stream` with the given `result`. When the stream gets here the
 * lease ends, and a non-zero `ticket` is reported with the first `delivered` bytes of it. If anything failed, the
 * ticket is reported at once, with the error that is returned. */
CUresult ob_progress_mark(CUresult result, CUstream stream, const ob_lease *lease, ob_ticket ticket, size_t delivered);

/* Marks a stream that holds no lease. */
CUresult ob_progress_mark_bare(CUstream stream, ob_ticket ticket);

/* The same, and the stream waits there until all that was reached before has been reported. */
CUresult ob_progress_hold(CUstream stream, ob_ticket ticket);

/* Reports a ticket whose work was never queued, or is over. Returns `result`. */
CUresult ob_progress_refuse(CUresult result, ob_ticket ticket);

/* Queues in the outbox all that has finished, after the shared host memory that it changed. With `after_wait`, looks at
 * that memory even if no mark was reached. Never calls the driver. */
void ob_progress_collect(bool after_wait);

/* Bracket a call that may wait for the device. The caller sends its reply next, behind all that has been reached. */
void ob_progress_begin_wait(void);
void ob_progress_end_wait(void);

/* Gives up the marks of a context that will reach no more of them. */
void ob_progress_abandon(ob_handle context, CUresult why);

/* Sleeps until there are marks, and then lists up to `capacity` of the contexts that have any. */
size_t ob_progress_wait_for_marks(ob_handle *contexts, size_t capacity);

/* Whether no mark is outstanding. */
bool ob_progress_is_idle(void);
