/* A replica's ranges. publish.c sends their changes, and apply.c stores the other party's. */
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/compiler.h"
#include "memwatch/mappings.h"
#include "mirror/replica_state.h"

ob_replica *ob_replica_create(ob_replica_side side, ob_curtain *curtain, ob_replica_send *send, void *context)
{
    ob_replica *replica = malloc(sizeof *replica);
    if (replica == NULL)
        return NULL;
    *replica = (ob_replica){.side = side, .curtain = curtain, .send = send, .context = context};
    replica->kept_end = &replica->kept;
    replica->update_end = &replica->update;
    pthread_mutex_init(&replica->send_lock, NULL);
    pthread_mutex_init(&replica->lock, NULL);
    return replica;
}

void ob_replica_observe(ob_replica *replica, ob_replica_observer observer)
{
    replica->observer = observer;
}

void ob_replica_lock(ob_replica *replica)
{
    static _Thread_local int own_id;
    if (own_id == 0)
        own_id = (int)syscall(SYS_gettid);
    pthread_mutex_lock(&replica->lock);
    replica->holder = own_id;
}

void ob_replica_unlock(ob_replica *replica)
{
    replica->holder = 0;
    pthread_mutex_unlock(&replica->lock);
}

void ob_replica_destroy(ob_replica *replica)
{
    while (replica->count > 0)
        ob_replica_remove(replica, replica->ranges[replica->count - 1].id);
    ob_diff_free_list(replica->kept);
    ob_diff_free_list(replica->update);
    free(replica->ranges);
    free(replica);
}

static size_t position_of(const ob_replica *replica, uint32_t id)
{
    size_t low = 0, high = replica->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (replica->ranges[middle].id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

ob_replica_range *ob_replica_find(const ob_replica *replica, uint32_t id)
{
    size_t position = position_of(replica, id);
    return position < replica->count && replica->ranges[position].id == id ? &replica->ranges[position] : NULL;
}

static ob_status insert_range(ob_replica *replica, ob_replica_range *added)
{
    if (ob_replica_find(replica, added->id) != NULL)
        return OB_INVALID;
    ob_replica_range *ranges = realloc(replica->ranges, (replica->count + 1) * sizeof *ranges);
    if (ranges == NULL)
        return OB_NO_MEMORY;
    replica->ranges = ranges;
    replica->most_lines = ob_max(replica->most_lines, replica->lines += added->twin.lines);
    size_t position = position_of(replica, added->id);
    memmove(ranges + position + 1, ranges + position, (replica->count++ - position) * sizeof *ranges);
    ranges[position] = *added;
    return OB_OK;
}

static void destroy_range(ob_replica_range *range)
{
    ob_page_set_destroy(&range->watched);
    ob_twin_destroy(&range->twin);
}

bool ob_replica_page(ob_replica_range *range)
{
    if (ob_replica_is_paged(range))
        return true;
    const ob_twin *twin = &range->twin;
    uintptr_t first = ob_align_up(twin->start, OB_PAGE_BYTES);
    size_t pages = (ob_max(twin->end, first) - first) / OB_PAGE_BYTES;
    range->first_page_line = ob_min((first - ob_twin_line_address(twin, 0)) / OB_LINE_BYTES, twin->lines);
    ob_twin_expect_gaps(twin);
    return ob_page_set_init(&range->watched, pages);
}

ob_status ob_replica_add(ob_replica *replica, uint32_t id, uintptr_t start, size_t size, unsigned traits)
{
    if (size == 0 || start > INTPTR_MAX / 2 || size > INTPTR_MAX / 2)
        return OB_INVALID;
    ob_replica_range added = {.id = id, .traits = traits};
    if (!ob_twin_init(&added.twin, start, size))
        return OB_NO_MEMORY;
    ob_replica_lock(replica);
    ob_status status =
        (traits & OB_REPLICA_PAGED) && !ob_replica_page(&added) ? OB_NO_MEMORY : insert_range(replica, &added);
    ob_replica_unlock(replica);
    if (status != OB_OK)
        destroy_range(&added);
    return status;
}

void ob_replica_unlist(ob_replica *replica, ob_replica_range *range)
{
    replica->lines -= range->twin.lines;
    destroy_range(range);
    memmove(range, range + 1, (size_t)(replica->ranges + --replica->count - range) * sizeof *range);
}

void ob_replica_remove(ob_replica *replica, uint32_t id)
{
    bool sends_twins = replica->side == OB_REPLICA_DEVICE;
    if (sends_twins)
        pthread_mutex_lock(&replica->send_lock);
    ob_replica_lock(replica);
    ob_replica_range *range = ob_replica_find(replica, id);
    if (range != NULL)
        ob_replica_unlist(replica, range);
    ob_replica_unlock(replica);
    if (sends_twins)
        pthread_mutex_unlock(&replica->send_lock);
}

/* Freeing registered memory before unregistering it does no harm on a local GPU, so it must do none here. */
bool ob_replica_can_reach(ob_replica_range *range)
{
    if ((range->traits & (OB_REPLICA_BORROWED | OB_REPLICA_FOREIGN)) && !range->unmapped)
        range->unmapped = !ob_pages_mapped(range->twin.start, range->twin.end);
    return !range->unmapped;
}

void ob_replica_drop_acknowledged(ob_replica *replica)
{
    while (replica->kept != NULL && replica->kept->header.number <= replica->acknowledged) {
        ob_diff *diff = replica->kept;
        replica->kept = diff->next;
        free(diff);
    }
    if (replica->kept == NULL)
        replica->kept_end = &replica->kept;
}
