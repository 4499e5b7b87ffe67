/* The registration cache. A region is kept only while every change of its pages would be seen.
 * The events lock guards every cache, so nothing is allocated, freed, registered or deregistered under it. */
#include <stdlib.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/sized.h"
#include "memwatch/events.h"
#include "memwatch/frames.h"
#include "memwatch/mappings.h"

struct ob_memory_region {
    TAILQ_ENTRY(ob_memory_region) place;
    uintptr_t start, end;
    void *handle;     /* null while it is being registered */
    uint64_t *frames; /* as they were then, if the cache checks them */
    size_t users;
    bool current; /* in the cache's `current` list; else in `retired` once it has no users */
};

TAILQ_HEAD(region_list, ob_memory_region);

struct ob_memory_cache {
    ob_memory_cache_options options;
    pid_t owner; /* a forked child has other pages, and no watches */
    bool fears_guards;
    int pagemap;                /* -1 unless it fears guards and is shown frames */
    struct region_list current; /* latest use first */
    struct region_list retired; /* waiting for a thread that may deregister them */
    size_t regions, bytes;      /* of `current` */
    ob_memory_cache_counts counts;
};

static void retire(ob_memory_cache *cache, ob_memory_region *region)
{
    TAILQ_REMOVE(&cache->current, region, place);
    region->current = false;
    cache->regions--;
    cache->bytes -= region->end - region->start;
    if (region->users == 0)
        TAILQ_INSERT_HEAD(&cache->retired, region, place);
}

static void invalidate(const ob_memory_event *event, void *context)
{
    ob_memory_cache *cache = context;
    for (ob_memory_region *region = TAILQ_FIRST(&cache->current), *next; region != NULL; region = next) {
        next = TAILQ_NEXT(region, place);
        if (event->address < region->end &&
            (event->address >= region->start || region->start - event->address < event->size)) {
            retire(cache, region);
            cache->counts.invalidated++;
        }
    }
}

static bool overlaps(void *context, uintptr_t start, uintptr_t end)
{
    const ob_memory_region *region = TAILQ_FIRST(&((ob_memory_cache *)context)->current);
    while (region != NULL && (end <= region->start || start >= region->end))
        region = TAILQ_NEXT(region, place);
    return region != NULL;
}

static bool forget(void *context, uintptr_t start, uintptr_t end)
{
    invalidate(&(ob_memory_event){.address = start, .size = end - start}, context);
    return true;
}

bool ob_caches_overlap(uintptr_t start, uintptr_t end)
{
    return ob_events_visit(invalidate, overlaps, start, end);
}

void ob_caches_forget(uintptr_t start, uintptr_t end)
{
    ob_events_visit(invalidate, forget, start, end);
}

/* Deregisters what is retired, and idle regions down to these limits. Returns whether there was anything. */
static bool trim(ob_memory_cache *cache, size_t max_regions, size_t max_bytes)
{
    struct region_list leaving = TAILQ_HEAD_INITIALIZER(leaving);
    ob_events_lock();
    for (ob_memory_region *region = TAILQ_LAST(&cache->current, region_list), *newer;
         region != NULL && (cache->regions > max_regions || cache->bytes > max_bytes); region = newer) {
        newer = TAILQ_PREV(region, region_list, place);
        if (region->users == 0)
            retire(cache, region);
    }
    TAILQ_CONCAT(&leaving, &cache->retired, place);
    ob_events_unlock();

    bool any = !TAILQ_EMPTY(&leaving);
    for (ob_memory_region *region = TAILQ_FIRST(&leaving), *next; region != NULL; region = next) {
        next = TAILQ_NEXT(region, place);
        if (region->handle != NULL)
            cache->options.deregister(cache->options.context, region->handle);
        free(region->frames);
        free(region);
    }
    return any;
}

ob_memory_cache *ob_memory_cache_create(const ob_memory_cache_options *options)
{
    if (options == NULL || !ob_sized_is_valid(options, OB_SIZE_THROUGH(ob_memory_cache_options, max_bytes)) ||
        ob_sized_sets_more(options, sizeof *options) || options->register_pages == NULL || options->deregister == NULL)
        return NULL;
    ob_memory_cache *cache = malloc(sizeof *cache);
    if (cache == NULL)
        return NULL;
    *cache = (ob_memory_cache){.owner = getpid(), .pagemap = -1};
    ob_sized_read(&cache->options, sizeof cache->options, options);
    TAILQ_INIT(&cache->current);
    TAILQ_INIT(&cache->retired);
    if ((cache->options.flags & ~(uint64_t)OB_MEMORY_CACHE_NO_GUARDS) != 0 || !ob_memory_subscribe(invalidate, cache)) {
        free(cache);
        return NULL;
    }
    cache->fears_guards = !(cache->options.flags & OB_MEMORY_CACHE_NO_GUARDS) && ob_guards_exist();
    if (cache->fears_guards)
        cache->pagemap = ob_frames_open();
    return cache;
}

void ob_memory_cache_destroy(ob_memory_cache *cache)
{
    if (cache == NULL)
        return;
    ob_memory_unsubscribe(invalidate, cache);
    trim(cache, 0, 0);
    if (cache->pagemap >= 0)
        close(cache->pagemap);
    free(cache);
}

static ob_memory_region *find(ob_memory_cache *cache, uintptr_t start, uintptr_t end)
{
    ob_events_lock();
    ob_memory_region *region = TAILQ_FIRST(&cache->current);
    while (region != NULL && (region->handle == NULL || start < region->start || end > region->end))
        region = TAILQ_NEXT(region, place);
    if (region != NULL) {
        region->users++;
        cache->counts.hits++;
        TAILQ_REMOVE(&cache->current, region, place);
        TAILQ_INSERT_HEAD(&cache->current, region, place);
    }
    ob_events_unlock();
    return region;
}

/* Regions are never merged: that would pin pages that the caller does not hold, and may be discarding right now. */
static ob_memory_region *add(ob_memory_cache *cache, uintptr_t start, uintptr_t end, bool may_keep)
{
    ob_memory_region *region = malloc(sizeof *region);
    if (region == NULL)
        return NULL;
    /* Watched, then listed, then registered: no release of the registered pages goes unseen. */
    bool watched = may_keep && ob_memory_watch((void *)start, end - start);
    *region = (ob_memory_region){.start = start, .end = end, .users = 1, .current = true};
    ob_events_lock();
    TAILQ_INSERT_HEAD(&cache->current, region, place);
    cache->regions++;
    cache->bytes += end - start;
    ob_events_unlock();

    const ob_memory_cache_options *options = &cache->options;
    trim(cache, options->max_regions, options->max_bytes);
    void *handle = options->register_pages(options->context, (void *)start, end - start);
    if (handle == NULL && trim(cache, 0, 0)) /* Idle regions may be using up the limit on locked memory. */
        handle = options->register_pages(options->context, (void *)start, end - start);
    if (watched && cache->fears_guards)
        watched = (region->frames = ob_frames_list(cache->pagemap, start, end)) != NULL;

    ob_events_lock();
    region->handle = handle;
    cache->counts.misses++;
    cache->counts.unwatched += !watched;
    if (region->current && (!watched || handle == NULL))
        retire(cache, region);
    ob_events_unlock();
    if (handle != NULL)
        return region;
    ob_memory_cache_release(cache, region);
    return NULL;
}

/* Against the two calls that send no event. A registration pins its frames, so no new page can have one of them. */
static bool is_unchanged(const ob_memory_cache *cache, const ob_memory_region *region, uintptr_t start, uintptr_t end)
{
    return ob_events_are_watched(start, end) &&
           (!cache->fears_guards ||
            ob_frames_match(cache->pagemap, start, end, region->frames + (start - region->start) / ob_page_size()));
}

ob_memory_region *ob_memory_cache_acquire(ob_memory_cache *cache, const void *address, size_t size)
{
    uintptr_t first = (uintptr_t)address, start = first & ~(ob_page_size() - 1);
    uintptr_t end = ob_align_up(first + size, ob_page_size());
    if (first + size <= first || end <= start)
        return NULL;
    bool may_keep = cache->owner == getpid() && (!cache->fears_guards || cache->pagemap >= 0);
    ob_memory_region *region = may_keep && ob_memory_settle() ? find(cache, start, end) : NULL;
    if (region != NULL && !is_unchanged(cache, region, start, end)) {
        ob_caches_forget(start, end);
        ob_memory_cache_release(cache, region);
        region = NULL;
    }
    return region != NULL ? region : add(cache, start, end, may_keep);
}

void ob_memory_cache_release(ob_memory_cache *cache, ob_memory_region *region)
{
    if (region == NULL)
        return;
    ob_events_lock();
    if (--region->users == 0 && !region->current)
        TAILQ_INSERT_HEAD(&cache->retired, region, place);
    ob_events_unlock();
    trim(cache, cache->options.max_regions, cache->options.max_bytes);
}

void *ob_memory_region_handle(const ob_memory_region *region)
{
    return region->handle;
}

bool ob_memory_cache_count(ob_memory_cache *cache, ob_memory_cache_counts *counts)
{
    if (counts == NULL || !ob_sized_is_valid(counts, OB_SIZE_THROUGH(ob_memory_cache_counts, invalidated)))
        return false;
    ob_events_lock();
    ob_memory_cache_counts now = cache->counts;
    ob_events_unlock();
    ob_sized_write(counts, &now, sizeof now);
    return true;
}
