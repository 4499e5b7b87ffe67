/* What graphs hold on the client: host calls for their host nodes, and for their copies of pageable memory. Graphs,
 * executable graphs and unfinished launches each count as a user. The caller holds the client's lock. */
#pragma once

#include "client/session/thread.h"

typedef struct ob_hold {
    uint64_t id; /* of the host call */
    size_t users;
    CUDA_HOST_NODE_PARAMS host;

    /* The worker copies to or from `bounce`, pinned memory with no gaps, in place of a pageable end of `box`: its
     * source if the hold `fetches`. */
    ob_box box;
    bool fetches;
    uint8_t *bounce;
    uint64_t bounce_serial;
    struct ob_hold *next_spent;
} ob_hold;

/* Holds, each under the name of the node that needs it, or under no node's if that is not known. All zeroes is an empty
 * set. */
typedef struct ob_holds {
    ob_buffer entries;
} ob_holds;

static inline bool ob_holds_any(const ob_holds *holds)
{
    return holds->entries.size > 0;
}

/* Holds that nothing uses any more. Their bounces are for the next copy, until they can be freed without a wait. */
extern ob_hold *ob_spent_holds;

/* Takes over `hold`, whose host call is `function`. */
CUresult ob_holds_add(const ob_thread *thread, ob_holds *holds, ob_hold *hold, CUhostFn function, void *data);
CUresult ob_holds_add_host(const ob_thread *thread, ob_holds *holds, CUhostFn function, void *data, uint64_t *id);

/* Null if nothing holds host call `id`. */
const ob_hold *ob_hold_with_id(uint64_t id);

/* Adds all of `from` to `to`: under the name `node`, or under the names that they have if that is zero. */
CUresult ob_holds_share(ob_holds *to, const ob_holds *from, ob_handle node);
void ob_holds_drop_node(ob_holds *holds, ob_handle node);
void ob_holds_clear(ob_holds *holds);

/* Keeps all of `holds` until `ticket` is done. */
CUresult ob_holds_keep_until(const ob_holds *holds, ob_ticket ticket);

/* Lets go of those whose ticket is done. */
void ob_holds_release_finished(void);
