/* Timing with only the driver: an event before each piece of work, and one after it. Any thread may call these. */
#pragma once

#include "protocol/cuda/profile.h"
#include "protocol/wire.h"

typedef struct ob_timing ob_timing;

bool ob_event_timing_start(void);

/* Allocates what the current context's first work will need, or a program that times that work would see the delay. */
void ob_event_timing_get_ready(void);

/* Whether the running command's work in this stream is to be timed. */
bool ob_event_timing_is_wanted(CUstream stream);

/* These bracket the driver call that queues the work which `record` describes. The first may return null; the second
 * takes that too, and returns `result`. A call that may block wants no gate. */
ob_timing *ob_event_timing_begin(CUstream stream, const ob_work_record *record, bool is_gated);
CUresult ob_event_timing_end(ob_timing *timing, CUresult result);

/* The same for a node of a graph, whose caller has the two events recorded. A null `record` is for two with nothing
 * between them, which tell what events themselves add. */
ob_timing *ob_event_timing_begin_node(CUstream stream, const ob_work_record *record, CUevent events[2]);
void ob_event_timing_end_node(ob_timing *timing, bool is_queued);

/* Adds the records of finished work. Returns whether any work is left. */
bool ob_event_timing_collect(void);

/* Call once its work has finished, before it is destroyed. */
void ob_event_timing_forget_context(ob_handle context);
