/* Which streams are being captured. The caller holds the client's lock, except where it says otherwise. */
#pragma once

#include "client/model/stream.h"

typedef struct ob_capture {
    struct ob_capture *next;
    uint64_t id;
    CUstream origin;
    CUgraph graph;
    bool owns_graph;   /* which then dies with it, unless it ends well */
    uint64_t failures; /* how many calls had failed when it was last known to be sound */
    uint32_t thread;
    uint64_t form;   /* of its work so far, as graph_record.h means it */
    int unexplained; /* pieces of that work that the form leaves out */
    size_t nodes;    /* one for each of the other pieces */
    bool is_odd;     /* even as one chain, its graph would not be plain */
} ob_capture;

extern ob_capture *ob_active_captures;

static inline bool ob_capture_is_any_active(void)
{
    return ob_active_captures != NULL;
}

/* The capture that `stream` is part of, or null. */
static inline ob_capture *ob_capture_of(const ob_stream *stream)
{
    ob_capture *capture = ob_active_captures;
    while (ob_unlikely(capture != NULL) && capture->id != stream->capture)
        capture = capture->next;
    return capture;
}

static inline bool ob_capture_includes(const ob_stream *stream)
{
    return ob_capture_of(stream) != NULL;
}

/* For work that is about to be noted in `stream`, if `result` is success: adds `facts`, none of them zero, to the form
 * of the stream's capture. A capture whose work is all explained is one chain of nodes, and ends without a wait. */
void ob_capture_explain(const ob_stream *stream, CUresult result, const uint64_t *facts, size_t count);

void ob_capture_forget_begun_in(CUstream origin);

/* Any failed call may have invalidated a capture, and only the driver knows which. Needs no lock. */
void ob_capture_note_failure(void);
bool ob_capture_is_in_doubt(const ob_stream *stream);
