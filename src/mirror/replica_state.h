/* The inside of a replica, for the files of this folder. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "mirror/diff.h"
#include "mirror/page_set.h"
#include "mirror/pages.h"
#include "mirror/replica.h"

enum { OB_PAGE_LINES = OB_PAGE_BYTES / OB_LINE_BYTES };

typedef enum ob_residence { OB_PAGE_ABSENT, OB_PAGE_COMING, OB_PAGE_RESIDENT } ob_residence;

/* What the host knows of one page of a paged range. */
typedef struct ob_page {
    uint32_t leaves_at; /* the count of publishes at which it is evicted */
    uint8_t residence;
    uint8_t visits;       /* how often it has been resident */
    uint8_t updates_left; /* that it may take from the device before it is evicted */
    bool is_expected : 1; /* a touch of the page before it should fetch it too */
    bool is_kept : 1;     /* it is never evicted */
} ob_page;

typedef struct ob_replica_range {
    uint32_t id;
    unsigned traits;
    bool unmapped;
    uint64_t reached_at;                  /* the update for which that was last checked */
    uintptr_t changed_start, changed_end; /* by the update that is being stored */
    ob_twin twin;

    /* Once it is paged. The lines outside its whole pages are always watched. */
    ob_page_set watched;
    size_t first_page_line;

    /* The pager's. */
    ob_page *pages;
    uint64_t diffs_when_fresh;                /* a diff could tell a running kernel its address */
    bool is_fresh;                            /* no kernel can have written it */
    bool is_kept;                             /* nothing is evicted from it any more */
    size_t last_first, last_end, last_window; /* of the latest read-ahead */
    int64_t spared_until;                     /* it was evicted unread, and so is now left alone for a while */
} ob_replica_range;

struct ob_replica {
    ob_replica_side side;
    ob_curtain *curtain;
    ob_replica_send *send;
    void *context;
    ob_replica_observer observer;
    int paging_faults; /* the pager's userfaultfd */

    pthread_mutex_t send_lock; /* keeps diffs in order, and alive while they are sent; taken before `lock` */
    pthread_mutex_t lock;      /* guards the rest; never held across a send */
    _Atomic int holder;        /* the id of the thread that has `lock` */
    ob_replica_range *ranges;  /* sorted by id */
    size_t count;
    int64_t held_since; /* when changes were first kept back, or 0 */
    uint64_t sent, applied, acknowledged;
    size_t bytes_to_acknowledge;
    ob_diff *kept, **kept_end; /* the host's diffs that the device may not have yet */

    /* The other party's update, while the rest of it is on its way. */
    ob_diff *update, **update_end;
    uint64_t received;
    size_t update_size, lines, most_lines;
};

void ob_replica_lock(ob_replica *replica);
void ob_replica_unlock(ob_replica *replica);

/* The caller holds `send_lock`. Sends what changed, whatever the observer says. */
ob_status ob_replica_flush(ob_replica *replica);

/* The caller holds both locks. */
void ob_replica_drop_acknowledged(ob_replica *replica);

/* The caller of the rest holds `lock`. */

ob_replica_range *ob_replica_find(const ob_replica *replica, uint32_t id);
void ob_replica_unlist(ob_replica *replica, ob_replica_range *range);

/* False if the program has unmapped it. */
bool ob_replica_can_reach(ob_replica_range *range);

/* Makes it paged, with no page watched, unless it is paged already. False when memory runs out. */
bool ob_replica_page(ob_replica_range *range);

static inline bool ob_replica_is_paged(const ob_replica_range *range)
{
    return range->watched.words != NULL;
}

static inline size_t ob_page_line(const ob_replica_range *range, size_t page)
{
    return range->first_page_line + page * OB_PAGE_LINES;
}

static inline uintptr_t ob_page_address(const ob_replica_range *range, size_t page)
{
    return ob_twin_line_address(&range->twin, ob_page_line(range, page));
}

static inline bool ob_page_request_fits(const ob_page_request *request, const ob_replica_range *range)
{
    return request->first <= range->watched.pages && request->count <= range->watched.pages - request->first;
}
