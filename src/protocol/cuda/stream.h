/* Commands for streams, events and host functions. */
#pragma once

#include "protocol/cuda/types.h"

CUresult obStreamCreate(ob_handle handle, unsigned flags, int priority);
CUresult obEventCreate(ob_handle handle, unsigned flags);

/* Reports `ticket` when the stream gets here. */
CUresult obStreamMark(CUstream stream, ob_ticket ticket);

/* Marks the stream first, if there is a ticket: whoever has seen the event complete has then seen the ticket too. */
CUresult obEventRecord(CUevent event, CUstream stream, unsigned flags, ob_ticket ticket);

/* `reached` says that the client has seen both events' tickets, which come a moment before the events themselves. */
CUresult obEventElapsedTime(float *milliseconds, CUevent start, CUevent end, int reached);

/* Holds the stream while the client runs host call `id`. A callback runs after an error too; a function does not. */
CUresult obHostCall(CUstream stream, uint64_t id, int is_callback);
