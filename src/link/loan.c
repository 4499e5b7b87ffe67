/* Giving back the memory that callers have lent to the lanes. */
#include <sched.h>
#include <string.h>

#include "link/state.h"

/* Not on the main lane, where one thread may carry a whole transfer and commands wait behind it. */
void ob_lane_preview(const ob_lane *lane, ob_frame *piece)
{
    if (piece->preview != NULL && lane->index != 0)
        piece->preview(piece->outside, piece->outside_size);
    piece->preview = NULL;
}

static void copy_piece(ob_lane *lane, ob_frame *piece)
{
    ob_link *link = lane->link;
    if ((piece->copy = ob_frame_new(&link->pool, piece->header, piece->outside_size)) == NULL) {
        ob_link_stop(link, OB_NO_MEMORY_FOR_MESSAGE);
        return;
    }
    ob_lane_preview(lane, piece);
    piece->outside = memcpy(piece->copy->body, piece->outside, piece->outside_size);
    atomic_fetch_add(&link->copied, piece->outside_size);
    if (lane->out.parts[0].iov_base == &piece->header)
        lane->out.parts[1].iov_base = piece->outside;
}

void ob_lane_copy_recallable(ob_lane *lane)
{
    ob_link *link = lane->link;
    for (ob_frame *each = lane->out.oldest; each != NULL; each = each->next) {
        if (!each->is_recallable)
            continue;
        /* Otherwise it will never be read again. */
        if (each->header.number > ob_link_acknowledged(link) && !atomic_load(&link->is_stopped))
            copy_piece(lane, each);
        each->is_recallable = false;
        atomic_fetch_sub(&lane->recallable, 1);
    }
}

/* A lane that is at work copies its own, between two pieces. One that sleeps or dials may take long to. */
static void recall_from(ob_lane *lane)
{
    for (; atomic_load(&lane->recallable) > 0; sched_yield()) {
        if (pthread_mutex_trylock(&lane->out.lock) != 0)
            continue;
        bool has_more = ob_lane_enqueue_handed(lane);
        ob_lane_copy_recallable(lane);
        pthread_mutex_unlock(&lane->out.lock);
        if (has_more)
            ob_lane_wake(lane);
        return;
    }
}

void ob_link_recall(ob_link *link)
{
    unsigned count = atomic_load(&link->lane_count);
    atomic_fetch_add(&link->recalls, 1);
    for (unsigned i = 1; i < count; i++) {
        if (atomic_load(&link->lanes[i].recallable) > 0)
            ob_lane_wake_if_dozing(&link->lanes[i]);
    }
    for (unsigned i = 0; i < count; i++)
        recall_from(&link->lanes[i]);
    atomic_fetch_sub(&link->recalls, 1);
}

void ob_link_reclaim(ob_link *link)
{
    ob_link_stop(link, "closed at this end");
    /* Whoever takes one of these locks afterwards sees that the link has stopped. */
    for (ob_lane *lane = link->lanes; lane < link->lanes + OB_COUNT(link->lanes); lane++) {
        pthread_mutex_lock(&lane->in.lock);
        pthread_mutex_lock(&lane->out.lock);
        pthread_mutex_unlock(&lane->out.lock);
        pthread_mutex_unlock(&lane->in.lock);
    }
}
