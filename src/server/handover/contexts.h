/* The session's contexts, and keeping a move's own driver calls away from what the program is destroying. */
#pragma once

#include "server/handover/record.h"

enum { OB_MAX_MOVED_CONTEXTS = 256 };

typedef struct ob_live_contexts {
    size_t count;
    struct {
        ob_handle name;
        CUdevice device;
    } each[OB_MAX_MOVED_CONTEXTS];
} ob_live_contexts;

/* Call it within `ob_contexts_hold`, or while no command runs. */
void ob_contexts_list(ob_live_contexts *contexts);

/* The first on that device, or zero. */
ob_handle ob_contexts_find(const ob_live_contexts *contexts, CUdevice device);

/* Makes the first of them current, and returns its name. Zero if there is none. */
ob_handle ob_contexts_enter_any(void);

/* For what may belong to no context: `name`, or if that is zero, the first. */
ob_handle ob_contexts_or_any(ob_handle name);

/* Bracket what the other worker cannot catch up with: the end of a context, or a change in managed memory. */
void ob_contexts_begin_change(void);
void ob_contexts_end_change(void);

/* For an attempt's first round. Such a change spoils it from then on. */
void ob_contexts_watch(void);
bool ob_contexts_have_changed(void);

/* Keeps contexts and memory from going until `ob_contexts_release`. Fails, and holds nothing, if the attempt is
 * spoilt. */
ob_status ob_contexts_hold(ob_error *error);
void ob_contexts_release(void);

/* Returns once every hold that had begun has ended. */
void ob_contexts_await_holders(void);
