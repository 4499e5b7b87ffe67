/* This process's part of `outboard run --trace`. Any thread may call these. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "client/session/thread.h"
#include "job/job.h"

typedef enum ob_track { OB_TRACK_BATCHES, OB_TRACK_UPLOADS, OB_TRACK_DOWNLOADS, OB_TRACKS } ob_track;

/* Messages in quick succession make one slice of a track. */
typedef struct ob_slice {
    int64_t from, until;
    size_t messages, bytes;
} ob_slice;

/* A kernel, copy or memset. */
typedef struct ob_gpu_slice {
    int device;
    uint32_t stream;
    int64_t from, until;
    const char *name;
    const char *category, *details; /* ours, and so fit for JSON; the details are members of an object */
} ob_gpu_slice;

extern int ob_timeline_fd;

static inline bool ob_timeline_is_on(void)
{
    return ob_timeline_fd >= 0;
}

/* Turns it on if the job is being traced. Call before the session's threads start. */
void ob_timeline_start(const ob_session *session);

/* On the calling thread's track. Times are those of ob_now. */
void ob_timeline_add_wait(const char *name, int64_t from, int64_t until, const int64_t parts[OB_CAUSES]);
void ob_timeline_add_bytes(ob_session *session, ob_track track, int64_t from, int64_t until, size_t size);
void ob_timeline_add_gpu_slice(const ob_gpu_slice *slice);
