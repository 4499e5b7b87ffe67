/* Keeps stream order where the host can see it. Bytes reach the host in two ways, downloads and changes to mirrored
 * memory, and an upload may leave long before its stream gets there. docs/internals/transfers.md lists the cases. The
 * caller holds the client's lock. */
#pragma once

#include "client/model/ranges.h"
#include "client/session/tickets.h"

/* Whether the program may be holding this stream back, and so may still write what is queued in it from now on. */
bool ob_order_may_be_held(const ob_thread *thread, const ob_stream *stream);

/* Whether an upload from this pinned range must read it only when `stream` gets there. */
bool ob_order_needs_late_upload(const ob_thread *thread, const ob_stream *stream, const ob_range *source);

/* Whether such an upload's source can change only if the program then changes a mirror, to let the stream go on. */
bool ob_order_only_mirrors_make_late(const ob_thread *thread, const ob_range *source);

/* What the tickets of one download have in common. `target` is null for pageable memory. */
ob_ticket_terms ob_order_download_terms(const ob_thread *thread, const ob_stream *stream, const ob_range *target,
                                        _Atomic unsigned *pending);

/* Call once all its pieces are queued. */
CUresult ob_order_after_download(ob_thread *thread, ob_stream *stream, const ob_range *target,
                                 const ob_ticket_terms *terms);

/* Call before a copy, memset or write of a value that the worker's driver makes to `target`, which may be null. */
CUresult ob_order_before_write(ob_thread *thread, ob_stream *stream, const ob_range *target, size_t size);

/* Call after a wait for a value has been queued, in place of `ob_stream_note_work`. */
CUresult ob_order_after_wait(ob_thread *thread, ob_stream *stream);

/* Call before work that another process can wait for, and after a wait for another process. */
CUresult ob_order_meet_other_processes(ob_thread *thread, ob_stream *stream);
