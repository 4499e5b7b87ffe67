/* What is still pending, and the one synchronize that need not wait for it. Frameworks follow each upload from pageable
 * memory with a synchronize of its stream. If nothing but such uploads is pending, that one returns once their bytes
 * are captured, and is *settled* on the worker. The caller holds the client's lock. */
#pragma once

#include "client/model/stream.h"

/* The stream's latest work is something that the program could see happen. */
void ob_backlog_add(ob_stream *stream);

/* The stream has work that is not known to have finished. */
void ob_backlog_enlist(ob_stream *stream);

/* The stream's latest work is an upload. It `is_unseen` if it goes from pageable memory to the device's own. */
void ob_backlog_note_upload(ob_thread *thread, ob_stream *stream, bool is_unseen);

/* Call before the command that destroys a stream, and when its record is removed. */
void ob_backlog_note_destroying(ob_thread *thread, ob_stream *stream);
void ob_backlog_forget(ob_stream *stream);

/* Whether work that is queued in this stream now may have to wait for anything but its earlier uploads. */
bool ob_backlog_has_more_than_uploads(const ob_stream *stream);

/* Whether the work of all the session's streams but `except`, which may be null, is known to be done before any later
 * command runs. If not, it asks the worker to say when, and does not wait for that. */
bool ob_backlog_is_clear(ob_thread *thread, const ob_stream *except);

/* Call before a wait for one stream. Libraries join their own streams to it, and a free that follows then knows that
 * those are done too. */
void ob_backlog_follow_others(ob_thread *thread, const ob_stream *awaited);

/* Whether work that uses the program's memory (relaxed.h) may be pending in `only`, or for null in any of the session's
 * streams. */
bool ob_backlog_has_host_work(ob_thread *thread, const ob_stream *only);

/* Whether uploads may stay pending for longer than with a local driver: not with strict synchronizes, nor when launches
 * block. */
bool ob_backlog_is_allowed(const ob_model *model);

/* Whether a synchronize of this stream is that one. Each upload allows only one. */
bool ob_backlog_may_settle(ob_thread *thread, const ob_stream *awaited);

/* Stands in for it: no later command runs before the stream is idle. */
CUresult ob_backlog_settle(ob_thread *thread, const ob_stream *stream);

/* For a synchronize in `context` that has nothing else to wait for: takes the time that the stand-ins have not. */
CUresult ob_backlog_await_settled(ob_thread *thread, const ob_context *context);
