#include "mirror/page_server.h"

#include <string.h>

#include "base/compiler.h"
#include "content/thread_pool.h"
#include "mirror/replica_state.h"

/* Sets `*range` to null if it has gone. */
static ob_status find_pages(const ob_replica *replica, const ob_page_request *request, ob_replica_range **range)
{
    *range = ob_replica_find(replica, request->range);
    if (*range == NULL || !ob_replica_can_reach(*range)) {
        *range = NULL;
        return OB_OK;
    }
    return !ob_replica_page(*range) ? OB_NO_MEMORY : ob_page_request_fits(request, *range) ? OB_OK : OB_INVALID;
}

ob_status ob_page_server_watch(ob_replica *replica, const ob_page_request *request)
{
    ob_replica_lock(replica);
    ob_replica_range *range;
    ob_status status = request->verb <= OB_PAGES_WATCH_ZEROS ? find_pages(replica, request, &range) : OB_INVALID;
    if (status == OB_OK && range != NULL) {
        /* The driver does not promise zeros. */
        if (request->verb == OB_PAGES_WATCH_ZEROS && (range->traits & OB_REPLICA_MANAGED))
            memset((void *)ob_page_address(range, request->first), 0, request->count * OB_PAGE_BYTES);
        ob_page_set_assign(&range->watched, request->first, request->first + request->count,
                           request->verb != OB_PAGES_UNWATCH);
    }
    ob_replica_unlock(replica);
    return status;
}

typedef struct snapshot {
    ob_replica_range *range;
    const uint8_t *source, *twin;
    uint8_t *buffer;
    ob_page_reply reply;
} snapshot;

static void take_64_pages(void *argument, size_t word)
{
    snapshot *taken = argument;
    const ob_page_request *request = &taken->reply.request;
    for (size_t i = 64 * word; i < ob_min(64 * word + 64, request->count); i++)
        if (ob_twin_refresh(&taken->range->twin, ob_page_line(taken->range, request->first + i), OB_PAGE_LINES,
                            taken->source + i * OB_PAGE_BYTES))
            taken->reply.changed[word] |= UINT64_C(1) << (i % 64);
}

/* While `send_lock` is held, the range stays, and no comparison changes its twin. */
static void gather_64_pages(void *argument, size_t word)
{
    const snapshot *taken = argument;
    uint8_t *to = taken->buffer + ob_page_reply_changed(&taken->reply, word) * OB_PAGE_BYTES;
    for (size_t i = 0; i < 64; i++)
        if (taken->reply.changed[word] >> i & 1)
            to = mempcpy(to, taken->twin + (64 * word + i) * OB_PAGE_BYTES, OB_PAGE_BYTES);
}

static bool is_idle(const ob_page_request *request, const ob_page_sender *sender)
{
    return request->verb == OB_PAGES_FETCH_IDLE && sender->is_still_idle(sender->context);
}

static ob_status send_snapshot(ob_replica *replica, const ob_page_request *request, const ob_page_sender *sender,
                               uintptr_t start, bool is_managed)
{
    size_t size = request->count * OB_PAGE_BYTES, words = (request->count + 63) / 64;
    bool is_copied = is_managed && is_idle(request, sender) && sender->copy(sender->context, start, size);
    snapshot taken = {.source = is_copied ? sender->buffer : (const uint8_t *)start,
                      .buffer = sender->buffer,
                      .reply.request = *request};

    ob_replica_lock(replica);
    taken.range = ob_replica_find(replica, request->range);
    size_t line = ob_page_line(taken.range, request->first);
    taken.twin = (const uint8_t *)&taken.range->twin.copy[line];
    ob_twin_expect_run(&taken.range->twin, line, request->count * OB_PAGE_LINES);
    ob_thread_pool_for_each(words, take_64_pages, &taken);
    ob_page_set_assign(&taken.range->watched, request->first, request->first + request->count, true);
    ob_replica_unlock(replica);

    /* These pages may hold a flag, which must not overtake its data. */
    bool is_at_rest = is_idle(request, sender);
    if (!is_at_rest && ob_replica_flush(replica) == OB_NO_MEMORY)
        return OB_NO_MEMORY;
    if (!is_copied || !is_at_rest || ob_page_reply_bytes(&taken.reply) < size)
        ob_thread_pool_for_each(words, gather_64_pages, &taken);
    sender->send(sender->context, &taken.reply);
    return OB_OK;
}

ob_status ob_page_server_fetch(ob_replica *replica, const ob_page_request *request, const ob_page_sender *sender)
{
    if (request->count == 0 || request->count > OB_FETCH_MAX_PAGES)
        return OB_INVALID;
    pthread_mutex_lock(&replica->send_lock);
    ob_replica_lock(replica);
    ob_replica_range *range;
    ob_status status = find_pages(replica, request, &range);
    uintptr_t start = status == OB_OK && range != NULL ? ob_page_address(range, request->first) : 0;
    bool is_managed = start != 0 && (range->traits & OB_REPLICA_MANAGED);
    ob_replica_unlock(replica);
    if (start != 0)
        status = send_snapshot(replica, request, sender, start, is_managed);
    pthread_mutex_unlock(&replica->send_lock);
    return status;
}
