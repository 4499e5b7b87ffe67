/* A stream's *trail* tells how far its work has got, and which other streams' work it comes after. Memory that is freed
 * in a stream keeps a point on that trail, which may outlive the stream. The caller holds the client's lock. */
#pragma once

#include "client/model/stream.h"

typedef struct ob_trail ob_trail;

/* A null trail stands for a point that has been passed. */
typedef struct ob_point {
    ob_trail *trail;
    uint64_t work;
} ob_point;

/* The same by name, which needs no hold on the trail. Zeroes for none. */
typedef struct ob_point_name {
    uint64_t trail, work;
} ob_point_name;

/* Null when out of memory. It lasts as long as the stream or any hold on it. */
ob_trail *ob_trail_of(ob_stream *stream);

/* Each may be given null. */
ob_trail *ob_trail_hold(ob_trail *trail);
void ob_trail_drop(ob_trail *trail);

/* The point behind all that was queued in the trail's stream. */
ob_point ob_trail_end(ob_trail *trail);

/* Makes a stream's end come after the work that the default stream's rules put before any new work in it. */
CUresult ob_trail_join_implicit_work(ob_thread *thread, ob_stream *stream);

/* Has the worker tell when the stream gets to its end, which has joined its implicit work. */
void ob_trail_watch_end(ob_thread *thread, ob_stream *stream);

bool ob_point_is_passed(ob_point point);

/* Whether events or the default stream's rules put it before new work in `stream`. */
bool ob_point_precedes(ob_point point, const ob_stream *stream);

/* Has the worker tell when it is passed, where that adds no order between streams. A trail has one such question out at
 * a time. */
void ob_point_watch(ob_thread *thread, ob_point point);

/* Makes `stream` wait for a point. Only a point that `can_be_joined` will do. */
bool ob_point_can_be_joined(ob_point point);
CUresult ob_point_join(ob_thread *thread, ob_point point, ob_stream *stream);

/* Pauses until it is passed. False if there is no way to learn of that. */
bool ob_point_await(ob_thread *thread, ob_point point);

/* ---- For streams and events ---- */

/* Where an event that has just been recorded lies. */
ob_point_name ob_trail_name_end(const ob_stream *stream);

/* The stream has been made to wait for such an event. */
void ob_trail_note_wait(ob_stream *stream, ob_point_name awaited);

/* Call before the command that destroys a stream, and when its record is removed. */
void ob_trail_note_destroying(ob_thread *thread, const ob_stream *stream);
void ob_trail_forget(ob_stream *stream);
