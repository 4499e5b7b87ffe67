/* Commands for streams, events and host functions. */
#pragma once

#include "protocol/cuda/types.h"

CUresult obStreamCreate(ob_handle handle, unsigned flags, int priority);
CUresult obEventCreate(ob_handle handle, unsigned flags);

/* Reports `ticket` when the stream gets here. */
CUresult obStreamMark(CUstream stream, ob_ticket ticket);

/* The same, and the stream goes on only once the worker has sent all that the stream wrote for the host, and has
 * finished storing what the host sent. `ticket` may be zero. */
CUresult obStreamPublish(CUstream stream, ob_ticket ticket);

/* Holds up every later command until the stream is idle, and then reports `ticket`. Only uploads may be pending. */
CUresult obSettle(CUstream stream, ob_ticket ticket);

/* The same with any work pending, and for `event` if that is not null, or else the stream, or else the context. The
 * ticket comes behind all that the reply to such a synchronize would. */
CUresult obSettleRelaxed(CUstream stream, CUevent event, ob_ticket ticket);

/* Marks the stream first, if there is a ticket: whoever has seen the event complete has then seen the ticket too. */
CUresult obEventRecord(CUevent event, CUstream stream, unsigned flags, ob_ticket ticket);

typedef struct ob_event_time {
    ob_handle event;
    uint64_t serial;     /* of its record */
    int64_t nanoseconds; /* from a point that is the same for all of a context's */
    int64_t travel;      /* the total length of the steps behind this that were long enough for a float to round */
} ob_event_time;

/* The same, and the event's time comes back under `name` and `serial`, with the first wait that finds it complete. */
CUresult obEventRecordTimed(CUevent event, CUstream stream, ob_ticket ticket, ob_handle name, uint64_t serial);

/* Comes before anything else that records or destroys such an event. */
CUresult obEventForgetTime(CUevent event);

/* `reached` says that the client has seen both events' tickets, which come a moment before the events themselves. */
CUresult obEventElapsedTime(float *milliseconds, CUevent start, CUevent end, int reached);

enum {
    OB_HOST_FUNCTION, /* holds the stream until it has returned; skipped after an error */
    OB_HOST_CALLBACK, /* the same, but runs after an error too */
    OB_HOST_NOTICE,   /* a function for which the stream does not wait */
};

/* Has the client run host call `id` when the stream gets here. */
CUresult obHostCall(CUstream stream, uint64_t id, int form);
