/* The times of events, which the worker sends along with waits. */
#pragma once

#include "client/model/event.h"

/* Posts a record whose time is wanted if it can be had. `ticket` is as for obEventRecord. */
CUresult ob_event_times_record(ob_thread *thread, ob_event *event, const ob_stream *stream, ob_ticket ticket);

/* Call before any other command that records or destroys it. Does nothing for null. */
void ob_event_times_forget(ob_thread *thread, ob_event *event);

/* False unless the times of both records are here. */
bool ob_event_times_between(const ob_event *start, const ob_event *end, float *milliseconds);

/* Runs without the client's lock. */
ob_status ob_event_times_receive(ob_session *session, const ob_notice *notice);
