/* Events. The caller holds the client's lock. */
#pragma once

#include "client/model/context.h"
#include "client/model/trail.h"

typedef struct ob_event {
    ob_node node;
    ob_context *context;
    unsigned flags;
    ob_ticket ticket;        /* done when the last record has completed */
    ob_point_name point;     /* of that record, if it has a ticket */
    uint64_t capture;        /* the id of the capture that holds its last record, if one does */
    bool unticketed;         /* its last record has no ticket, so only the driver knows its state */
    bool recorded_elsewhere; /* for good: a graph or another process may record it at any time */
} ob_event;

/* A record for an event that the worker creates under `handle`; null when out of memory. */
ob_event *ob_event_new(ob_context *context, ob_handle handle, unsigned flags);

/* Notes that something other than cuEventRecord has recorded it, or (`for_good`) may do so from now on. */
void ob_event_note_foreign_record(CUevent handle, bool for_good);
