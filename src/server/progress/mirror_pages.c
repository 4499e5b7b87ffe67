#include "server/progress/mirror_pages.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/sorted.h"
#include "base/table.h"
#include "memwatch/mappings.h"
#include "protocol/cuda/mirror.h"
#include "server/core/room.h"
#include "server/core/window.h"
#include "server/progress/mirror.h"

typedef struct pages {
    uint64_t start, end;
} pages;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_sorted by_end;
static ob_table by_id;
static _Atomic size_t managed_count;

static const ob_mirror_span *overlapping(uint64_t start, size_t size)
{
    const ob_mirror_span *next = ob_sorted_above(&by_end, start);
    return next != NULL && next->start < start + size ? next : NULL;
}

static uint64_t key_for(uint32_t id)
{
    return (uint64_t)id + 1;
}

static bool enlist(ob_mirror_span *span)
{
    if (!ob_table_put(&by_id, key_for(span->id), span))
        return false;
    if (ob_sorted_add(&by_end, span->start + span->size, span))
        return true;
    ob_table_remove(&by_id, key_for(span->id));
    return false;
}

/* The pages of a span that is not in the list, less those that a neighbour in the list uses too. */
static pages own_pages(ob_mirror_span span)
{
    size_t page = ob_page_size();
    pages own = {span.start & ~(page - 1), ob_align_up(span.start + span.size, page)};
    if (overlapping(own.start, page) != NULL)
        own.start += page;
    if (own.start < own.end && overlapping(own.end - page, page) != NULL)
        own.end -= page;
    return own;
}

static CUresult map_pages(pages own)
{
    size_t size = own.end - own.start;
    if (size == 0)
        return CUDA_SUCCESS;
    void *wanted = ob_pointer_to(own.start);
    int placement = ob_window_is_plugged(own.start, size) ? MAP_FIXED : MAP_FIXED_NOREPLACE;
    void *got = mmap(wanted, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | placement, -1, 0);
    if (got == MAP_FAILED)
        return errno == EEXIST ? CUDA_ERROR_ALREADY_MAPPED : CUDA_ERROR_OUT_OF_MEMORY;
    if (got != wanted) { /* an old kernel takes MAP_FIXED_NOREPLACE as a hint */
        munmap(got, size);
        return CUDA_ERROR_ALREADY_MAPPED;
    }
    madvise(got, size, MADV_HUGEPAGE);
    return CUDA_SUCCESS;
}

static void release_pages(ob_mirror_span span)
{
    if (span.is_drivers)
        return;
    pages own = own_pages(span);
    size_t size = own.end - own.start;
    if (size > 0 && !(ob_window_is_plugged(own.start, size) && ob_window_plug(own.start, size)))
        munmap(ob_pointer_to(own.start), size);
}

static CUresult map_zeros(ob_mirror_span span)
{
    pages own = own_pages(span);
    CUresult result = map_pages(own);
    if (result != CUDA_SUCCESS)
        return result;
    /* A neighbour's page may hold what an earlier mirror left there. */
    uint64_t end = span.start + span.size;
    if (span.start < own.start)
        memset(ob_pointer_to(span.start), 0, ob_min(own.start, end) - span.start);
    if (own.end < end)
        memset(ob_pointer_to(own.end), 0, end - own.end);
    return CUDA_SUCCESS;
}

static bool is_drivers_managed(ob_mirror_span span)
{
    return span.is_drivers && (span.flags & OB_MIRROR_MANAGED);
}

/* Its pages, unless they are the driver's and counted there, and its twin with that one's masks. The driver may move
 * managed pages to the host at any time. The twin of a paged one grows with use, and the supervisor measures that. */
static uint64_t host_memory_for(ob_mirror_span span)
{
    return span.flags & OB_MIRROR_PAGED ? span.size : (span.is_drivers ? 0 : span.size) + span.size + span.size / 4;
}

CUresult ob_mirror_pages_add(ob_mirror_span span)
{
    if (span.size == 0 || span.start < ob_page_size() || span.start > INTPTR_MAX / 2 || span.size > INTPTR_MAX / 2)
        return CUDA_ERROR_INVALID_VALUE;
    ob_mirror_span *added = malloc(sizeof *added);
    if (added == NULL || !ob_room_take_host_memory(host_memory_for(span))) {
        free(added);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *added = span;
    pthread_mutex_lock(&lock);
    CUresult result = CUDA_ERROR_ALREADY_MAPPED;
    if (ob_table_get(&by_id, key_for(span.id)) == NULL && overlapping(span.start, span.size) == NULL)
        result = span.is_drivers ? CUDA_SUCCESS : map_zeros(span);
    if (result == CUDA_SUCCESS && !enlist(added)) {
        release_pages(span);
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (result != CUDA_SUCCESS) {
        ob_own_account->host_memory -= host_memory_for(span);
        free(added);
    }
    managed_count += result == CUDA_SUCCESS && is_drivers_managed(span);
    pthread_mutex_unlock(&lock);
    return result;
}

bool ob_mirror_pages_find(uint32_t id, ob_mirror_span *span)
{
    pthread_mutex_lock(&lock);
    const ob_mirror_span *found = ob_table_get(&by_id, key_for(id));
    if (found != NULL)
        *span = *found;
    pthread_mutex_unlock(&lock);
    return found != NULL;
}

bool ob_mirror_pages_next(uint64_t address, ob_mirror_span *span)
{
    pthread_mutex_lock(&lock);
    const ob_mirror_span *found = ob_sorted_above(&by_end, address);
    if (found != NULL)
        *span = *found;
    pthread_mutex_unlock(&lock);
    return found != NULL;
}

bool ob_mirror_pages_overlap(uint64_t start, size_t size)
{
    pthread_mutex_lock(&lock);
    bool found = overlapping(start, size) != NULL;
    pthread_mutex_unlock(&lock);
    return found;
}

void ob_mirror_pages_remove(uint32_t id)
{
    pthread_mutex_lock(&lock);
    ob_mirror_span *removed = ob_table_get(&by_id, key_for(id));
    if (removed != NULL) {
        ob_table_remove(&by_id, key_for(id));
        ob_sorted_remove(&by_end, removed->start + removed->size);
        release_pages(*removed);
        ob_own_account->host_memory -= host_memory_for(*removed);
        managed_count -= is_drivers_managed(*removed);
        free(removed);
    }
    pthread_mutex_unlock(&lock);
}

bool ob_mirror_covers(uint64_t address, size_t size)
{
    pthread_mutex_lock(&lock);
    const ob_mirror_span *span = overlapping(address, 1);
    bool covers = span != NULL && size <= span->start + span->size - address;
    pthread_mutex_unlock(&lock);
    return covers;
}

bool ob_mirror_pages_have_managed(void)
{
    return managed_count > 0;
}
