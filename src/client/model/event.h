/* Events. The caller holds the client's lock. */
#pragma once

#include "client/model/context.h"
#include "client/model/trail.h"
#include "protocol/cuda/stream.h"

typedef struct ob_event {
    ob_node node;
    ob_context *context;
    unsigned flags;
    ob_ticket ticket;        /* done when the last record has completed */
    ob_point_name point;     /* of that record, if it has a ticket */
    CUstream stream;         /* of that record, unless it is the legacy one, */
    uint64_t work;           /* and the last work there before it */
    uint64_t capture;        /* the id of the capture that holds its last record, if one does */
    bool unticketed;         /* its last record has no ticket, so only the driver knows its state */
    bool recorded_elsewhere; /* for good: a graph or another process may record it at any time */
    uint64_t timed_record;   /* the serial of its last record if the worker sends that one's time, else zero */
    ob_event_time time;
} ob_event;

/* A record for an event that the worker creates under `handle`; null when out of memory. */
ob_event *ob_event_new(ob_context *context, ob_handle handle, unsigned flags);

/* Call before something other than cuEventRecord may record it, with its handle, which may be anything. */
void ob_event_expect_foreign_record(CUevent handle);

/* Notes that such a thing has recorded it, or (`for_good`) may do so from now on. */
void ob_event_note_foreign_record(CUevent handle, bool for_good);
