/* Streams, and what the client knows of the work in them. The caller holds the client's lock. */
#pragma once

#include <sys/queue.h>

#include "base/registry.h"
#include "client/model/commands.h"

/* Work is numbered in the order of its calls, across all streams. */
typedef struct ob_stream {
    ob_node node;
    ob_context *context;
    CUstream handle; /* on the wire */
    unsigned flags;
    int priority;
    uint64_t last_work;
    uint64_t synced; /* a wait on this stream has covered the work up to this number */
    uint64_t marked; /* and `mark` covers it up to this one */
    ob_ticket mark;
    uint64_t last_visible_work; /* see backlog.h */
    uint64_t last_other_work;   /* than an upload whose bytes are on their way */
    uint64_t last_host_work;    /* these two are relaxed.c's: work that may read or write the program's memory, */
    uint64_t last_join;         /* and work that may wait for another stream's */
    uint64_t last_delay;        /* see kernel/delay_kernel.h */
    LIST_ENTRY(ob_stream) busy;
    LIST_ENTRY(ob_stream) unheld; /* see host_function.h */
    ob_ticket last_function;      /* done once the last that it did not wait for has returned */
    const ob_thread *user;        /* the last to queue anything but host functions and waits for events */
    bool has_many_users;
    uint64_t followed;      /* up to here, its work is covered by a mark of activity.c */
    uint64_t capture;       /* the id of the last capture that it was part of */
    struct ob_trail *trail; /* null until pool memory has to do with it */
    ob_buffer capture_info; /* the arrays that cuStreamGetCaptureInfo last handed out */
} ob_stream;

/* The stream that the program means by `handle`. Sends this call's commands to its context. */
CUresult ob_stream_find(ob_thread *thread, CUstream handle, ob_stream **stream);

/* The same, for queueing work: fails if the context has faulted. */
CUresult ob_stream_resolve(ob_thread *thread, CUstream handle, ob_stream **stream);

/* The same, for work that may run before the stream's host functions have returned: see host_function.h. */
CUresult ob_stream_resolve_unheld(ob_thread *thread, CUstream handle, ob_stream **stream);

/* A record for a stream that the worker creates under `handle`; null when out of memory. */
ob_stream *ob_stream_new(ob_context *context, ob_handle handle, unsigned flags, int priority);

void ob_stream_note_priority(ob_stream *stream, int priority);

CUstream ob_stream_own_on_wire(ob_thread *thread);

static inline CUstream ob_stream_on_wire(ob_thread *thread, CUstream handle)
{
    bool is_own = handle == CU_STREAM_PER_THREAD || (handle == NULL && thread->per_thread_default);
    return ob_unlikely(is_own) ? ob_stream_own_on_wire(thread) : handle;
}

/* Whether work in this stream is captured, or would invalidate a capture. */
bool ob_stream_may_meet_capture(const ob_stream *stream);

/* OB_POST if the arguments are `sure` and no capture can make the driver refuse work in this stream. */
ob_how ob_stream_how(const ob_stream *stream, bool sure);

/* Call after each command that queued work, with its result, which is returned. If the command marked the stream behind
 * its work, `mark` is that ticket; it is closed if the command failed. */
CUresult ob_stream_note_work(ob_stream *stream, ob_ticket mark, CUresult result);
/* The same for a piece of a posted upload, after the last of which comes `ob_backlog_note_upload`. */
CUresult ob_stream_note_upload(ob_stream *stream, ob_ticket mark, CUresult result);
void ob_stream_note_work_by_handle(ob_thread *thread, CUstream handle);

/* The last work in other streams that new work in this one would wait for. */
uint64_t ob_stream_implicit_work(const ob_stream *stream);

/* Whether a wait has covered all its work. */
bool ob_stream_is_synced(const ob_stream *stream);

/* Whether `*ticket` (perhaps zero) is done just when all is that work queued here now would wait for. */
bool ob_stream_has_current_mark(const ob_stream *stream, ob_ticket *ticket);

/* Posts a mark that does not count as work, and returns its ticket; zero if none is to be had. `*covered` becomes the
 * work before it. `pending`, if not null, counts the ticket until it is done. */
ob_ticket ob_stream_post_mark(ob_thread *thread, const ob_stream *stream, _Atomic unsigned *pending, uint64_t *covered);

/* The number of the latest work, and the note that a wait in this stream, begun then, has succeeded. */
uint64_t ob_stream_latest_work(void);
void ob_stream_note_synced(ob_stream *stream, uint64_t until);

/* Waits for the stream, if it has work that was not waited for. */
CUresult ob_stream_synchronize(ob_thread *thread, ob_stream *stream);

/* The same, unless it directly follows an upload and can be settled (backlog.h), or can be relaxed (relaxed.h). */
CUresult ob_stream_finish_upload(ob_thread *thread, ob_stream *stream);

void ob_stream_destroy_own(ob_thread *thread);
