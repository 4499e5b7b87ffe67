#include "client/memory/host_memory.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "client/memory/mirror.h"
#include "client/memory/paging.h"
#include "client/memory/shelf.h"
#include "client/model/backlog.h"
#include "client/model/device.h"
#include "client/model/relaxed.h"
#include "client/model/visit.h"
#include "client/session/entry.h"
#include "client/session/records.h"
#include "client/session/tickets.h"
#include "client/session/window.h"
#include "generated/client_calls.h"
#include "job/environment.h"
#include "memwatch/mappings.h"
#include "protocol/window.h"

enum { HUGE_PAGE = 2 << 20, LONGEST_LOCKED_SCAN = 1 << 20 };

/* Where in the host zone allocations begin. Uploads are searched for their addresses, so these should be unlike data.
 */
#define UNLIKELY_OFFSET UINT64_C(0x67e1200000)

size_t ob_shared_mapping_ranges;

static size_t host_zone_size(ob_window window)
{
    return ob_window_worker_zone(window) - ob_window_host_zone(window);
}

/* Frees the list. */
static CUresult share_found(ob_thread *thread, ob_buffer *found, bool is_whole)
{
    CUresult result = is_whole ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t i = 0; result == CUDA_SUCCESS && i < found->size / sizeof(uint64_t); i++) {
        ob_range *range = ob_range_at(((const uint64_t *)found->bytes)[i]);
        if (range != NULL && ob_range_lacks_mirror(thread, range) && ob_mirror_has_room_for(thread, range))
            result = ob_mirror_share(thread, range);
    }
    ob_buffer_free(found);
    return result;
}

static __attribute__((noinline)) CUresult share_escaped(ob_thread *thread, const void *bytes, size_t size)
{
    ob_buffer found = {0};
    bool pauses = size > LONGEST_LOCKED_SCAN;
    if (pauses)
        ob_pause();
    bool is_whole = ob_escape_find(thread->session, bytes, size, false, &found);
    if (pauses)
        ob_resume();
    return share_found(thread, &found, is_whole);
}

inline CUresult ob_host_memory_scan(ob_thread *thread, const void *bytes, size_t size)
{
    if (ob_unlikely(ob_is_relaxed))
        ob_relaxed_scan(thread, bytes, size);
    bool is_possible = ob_ranges_lack_mirrors(thread->session) && ob_escape_is_possible(bytes, size);
    return ob_unlikely(is_possible) ? share_escaped(thread, bytes, size) : CUDA_SUCCESS;
}

void ob_host_memory_begin_scan(ob_thread *thread, const void *bytes, size_t size, ob_host_scan *scan)
{
    *scan = (ob_host_scan){.search = {thread->session, bytes, size, .bases = &scan->found}};
    scan->is_shared =
        ob_ranges_lack_mirrors(thread->session) && ob_link_has_bulk_lanes(thread->session->connection.link);
    if (scan->is_shared)
        ob_escape_offer(&scan->search);
}

CUresult ob_host_memory_end_scan(ob_thread *thread, ob_host_scan *scan, bool was_posted)
{
    if (ob_unlikely(ob_is_relaxed) && was_posted)
        ob_relaxed_scan(thread, scan->search.bytes, scan->search.size);
    if (!was_posted || !ob_ranges_lack_mirrors(thread->session)) {
        ob_escape_withdraw(&scan->search);
        ob_buffer_free(&scan->found);
        return CUDA_SUCCESS;
    }
    ob_pause();
    bool is_whole = ob_escape_finish(&scan->search);
    ob_resume();
    return share_found(thread, &scan->found, is_whole);
}

CUresult ob_host_memory_scan_launch(ob_thread *thread, const void *parameters, size_t size)
{
    if (ob_model_of(thread)->mirror_count > 0) {
        ob_mirror_await_opening(thread);
        ob_paging_catch_up(thread);
    }
    return ob_host_memory_scan(thread, parameters, size);
}

static size_t whole_pages(size_t size)
{
    return ob_align_up(size, ob_page_size());
}

/* Goes round the window's host zone, so that a freed address is not soon used again. Zero if there is no room. */
static uint64_t find_addresses(ob_session *session, size_t size)
{
    uint64_t *next = &session->model->next_host_address;
    uint64_t start = ob_window_host_zone(session->window), end = start + host_zone_size(session->window);
    size_t alignment = size >= HUGE_PAGE ? HUGE_PAGE : whole_pages(1);
    if (*next == 0 && end - start > UNLIKELY_OFFSET)
        *next = start + UNLIKELY_OFFSET;
    for (int lap = 0; lap < 2; lap++, *next = start) {
        for (uint64_t at = ob_align_up(ob_max(*next, start), alignment); at < end && size <= end - at;) {
            const ob_range *taken = ob_range_from(at);
            if (taken != NULL && taken->base < at + size) {
                at = ob_align_up(taken->base + taken->size, alignment);
            } else if (ob_shelf_overlaps(session, at, size)) {
                at += alignment;
            } else {
                *next = at + size;
                return at;
            }
        }
    }
    return 0;
}

static void unmap_allocation(ob_range *range)
{
    ob_mirror_let_go(range);
    ob_window_unmap(range->base, whole_pages(range->size));
    free(range->advice);
}

/* Whether a kernel could already read some of this range without a fault, as a GPU maps whole pages. */
static bool is_beside_a_mirror(const ob_thread *thread, const ob_range *range)
{
    uint64_t at = range->base & ~(ob_page_size() - 1), end = whole_pages(range->base + range->size);
    for (const ob_range *next; (next = ob_range_from(at)) != NULL && next->base < end; at = next->base + next->size)
        if (ob_range_has_mirror(thread, next))
            return true;
    return false;
}

/* For the memory that does not wait until its address escapes. */
static CUresult share_if_due(ob_thread *thread, ob_range *range)
{
    bool is_due = (range->kind == OB_RANGE_MANAGED && range->session == thread->session) ||
                  is_beside_a_mirror(thread, range) ||
                  ((range->is_for_kernels || ob_environment_is_on(OB_ENV_TRACK_ALL_HOST_MEMORY)) &&
                   ob_mirror_has_room_for(thread, range));
    return is_due ? ob_mirror_share(thread, range) : CUDA_SUCCESS;
}

/* Completes a new record, and removes it if that fails. On another server, a kernel that needed it would fault. */
static CUresult set_up(ob_thread *thread, ob_range *range, unsigned flags, void (*let_go)(ob_range *))
{
    _Static_assert(CU_MEMHOSTALLOC_DEVICEMAP == CU_MEMHOSTREGISTER_DEVICEMAP, "one flag for both");
    range->is_for_kernels = ob_range_is_host(range) && (flags & CU_MEMHOSTALLOC_DEVICEMAP);
    range->flags = ob_range_is_host(range) ? flags | CU_MEMHOSTALLOC_DEVICEMAP : flags;
    range->is_ours = let_go == unmap_allocation;
    range->let_go = let_go;
    CUresult result = ob_escape_watch(range) ? share_if_due(thread, range) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result != CUDA_SUCCESS)
        ob_range_remove(range);
    else if (ob_unlikely(ob_is_relaxed) && range->kind == OB_RANGE_PINNED && range->is_for_kernels)
        ob_relaxed_note_mapped(thread, range->base, range->size);
    OB_EACH_SESSION (other) {
        if (result == CUDA_SUCCESS && other != range->session && ob_context_on(other) != NULL) {
            ob_visit before = ob_visit_begin(thread, other);
            ob_visit_end(thread, before, share_if_due(thread, range));
        }
    }
    return result;
}

void ob_host_memory_welcome(ob_thread *thread)
{
    ob_range *range;
    for (uint64_t at = 0; ob_session_count > 1 && (range = ob_range_from(at)) != NULL;) {
        at = range->base + range->size;
        if (range->session != thread->session && range->context != NULL && ob_range_is_on_client(range))
            share_if_due(thread, range);
    }
}

static CUresult allocate_again(ob_thread *thread, const ob_shelved *shelved, unsigned flags)
{
    ob_range *range =
        ob_range_add(thread, shelved->base, shelved->size, OB_RANGE_PINNED, thread->context, &thread->context->node);
    if (range == NULL) {
        ob_mirror_drop(thread, shelved->context, shelved->mirror);
        ob_window_unmap(shelved->base, whole_pages(shelved->size));
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    memset(ob_pointer_to(shelved->base), 0, shelved->size);
    ob_mirror_give(thread, range, shelved->mirror);
    return set_up(thread, range, flags, unmap_allocation);
}

/* Its addresses are the worker's, and stay reserved. */
static void unmap_drivers(ob_range *range)
{
    ob_mirror_let_go(range);
    ob_window_clear(range->base, whole_pages(range->size));
    free(range->advice);
}

/* CUDA_ERROR_NOT_SUPPORTED: the server's host memory must stand in for it. */
static CUresult allocate_drivers(ob_thread *thread, size_t size, unsigned flags, uint64_t *base)
{
    ob_context *context = thread->context;
    if (size >= OB_WINDOW_SIZE ||
        !ob_device_attribute(context->facts.device, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) ||
        !ob_paging_suits(thread, OB_RANGE_MANAGED, size))
        return CUDA_ERROR_NOT_SUPPORTED;
    uint32_t mirror;
    CUresult result = ob_mirror_allocate_managed(thread, size, base, &mirror);
    if (result != CUDA_SUCCESS)
        return result;
    ob_range *range;
    if ((result = ob_range_add_device(thread, *base, size, OB_RANGE_MANAGED, context, &context->node, &range)) ==
        CUDA_SUCCESS) {
        range->flags = flags;
        range->is_ours = range->is_drivers = true;
        range->let_go = unmap_drivers;
        int sharing = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
        bool is_mapped = mmap(ob_pointer_to(*base), size, PROT_READ | PROT_WRITE, sharing, -1, 0) != MAP_FAILED;
        if ((result = is_mapped ? ob_mirror_page_managed(thread, range, mirror) : CUDA_ERROR_OUT_OF_MEMORY) ==
            CUDA_SUCCESS)
            return result;
        ob_range_remove(range);
    }
    ob_submit_obMirrorDrop(thread, OB_WAIT, mirror);
    ob_submit_obManagedFree(thread, OB_WAIT, *base);
    return result;
}

CUresult ob_host_memory_allocate(ob_thread *thread, size_t size, ob_range_kind kind, unsigned flags, uint64_t *base)
{
    CUresult result = kind == OB_RANGE_MANAGED ? allocate_drivers(thread, size, flags, base) : CUDA_ERROR_NOT_SUPPORTED;
    if (result != CUDA_ERROR_NOT_SUPPORTED)
        return result;
    ob_shelved shelved;
    if (kind == OB_RANGE_PINNED && ob_shelf_take(thread, size, &shelved)) {
        *base = shelved.base;
        return allocate_again(thread, &shelved, flags);
    }
    size_t mapped = size < OB_WINDOW_SIZE ? whole_pages(size) : OB_WINDOW_SIZE;
    if ((*base = find_addresses(thread->session, mapped)) == 0)
        return ob_past_limit(host_zone_size(thread->session->window) >> 30, "GiB of pinned and managed memory");
    if (!ob_window_map(*base, mapped))
        return CUDA_ERROR_OUT_OF_MEMORY;
    ob_range *range = ob_range_add(thread, *base, size, kind, thread->context, &thread->context->node);
    if (range == NULL) {
        ob_window_unmap(*base, mapped);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    return set_up(thread, range, flags, unmap_allocation);
}

CUresult ob_cuMemHostAlloc(ob_thread *thread, void **pp, size_t bytesize, unsigned int Flags)
{
    ob_context *context;
    CUresult result = ob_context_usable(thread, &context);
    unsigned known = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
    if (result != CUDA_SUCCESS || pp == NULL || (Flags & ~known) != 0)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    *pp = NULL;
    if (bytesize == 0)
        return CUDA_SUCCESS;

    uint64_t base;
    result = ob_host_memory_allocate(thread, bytesize, OB_RANGE_PINNED, Flags, &base);
    if (result == CUDA_SUCCESS)
        *pp = ob_pointer_to(base);
    return result;
}

/* Waits for the device, as the driver does, and for copies from other contexts that still use the memory. */
static CUresult retire(ob_thread *thread, ob_range *range)
{
    ob_visit before = ob_visit_begin(thread, range->session);
    ob_mirror_recall(thread, range);
    CUresult result = ob_backlog_is_clear(thread, NULL) ? ob_backlog_await_settled(thread, range->context)
                                                        : ob_context_synchronize(thread, range->context);
    if (result == CUDA_SUCCESS)
        result = ob_commands_flush(thread);
    if (result == CUDA_SUCCESS)
        result = ob_ticket_await_all(thread, &ob_range_use_by(thread, range)->pending_downloads);
    if (result == CUDA_SUCCESS)
        ob_escape_forget(range);
    if (result == CUDA_SUCCESS && ob_range_has_mirror(thread, range) &&
        !(ob_backlog_is_clear(thread, NULL) && ob_shelf_keep(thread, range)))
        result = ob_mirror_close_opened(thread, range);
    bool frees_drivers = result == CUDA_SUCCESS && range->is_drivers && !ob_record_is_removed(&range->node);
    uint64_t base = range->base;
    if (result == CUDA_SUCCESS)
        ob_range_remove(range);
    if (frees_drivers) /* only now, because the driver may give these addresses to another thread */
        result = ob_submit_obManagedFree(thread, OB_WAIT, base);
    return ob_visit_end(thread, before, result);
}

CUresult ob_host_memory_free(ob_thread *thread, uint64_t base, ob_range_kind kind)
{
    ob_range *range = ob_range_at(base);
    if (range == NULL || range->kind != kind || range->base != base || !range->is_ours)
        return CUDA_ERROR_INVALID_VALUE;
    return retire(thread, range);
}

CUresult ob_cuMemFreeHost(ob_thread *thread, void *p)
{
    return p != NULL ? ob_host_memory_free(thread, ob_handle_of(p), OB_RANGE_PINNED) : CUDA_SUCCESS;
}

static void let_go_of_registered(ob_range *range)
{
    ob_mirror_let_go(range);
    ob_shared_mapping_ranges -= range->is_shared_mapping;
}

CUresult ob_cuMemHostRegister_v2(ob_thread *thread, void *p, size_t bytesize, unsigned int Flags)
{
    ob_context *context;
    uint64_t base = ob_handle_of(p);
    CUresult result = ob_context_usable(thread, &context);
    unsigned known = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_READ_ONLY;
    if (result != CUDA_SUCCESS || p == NULL || bytesize == 0 || base + bytesize < base || (Flags & ~known) != 0)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    const ob_range *taken = ob_range_from(base);
    if (taken != NULL && taken->base < base + bytesize)
        return taken->kind == OB_RANGE_REGISTERED ? CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
                                                  : CUDA_ERROR_INVALID_VALUE;
    ob_mappings mappings;
    if (!ob_mappings_find(base, base + bytesize, &mappings) || !mappings.readable ||
        !(mappings.writable || (Flags & CU_MEMHOSTREGISTER_READ_ONLY)))
        return CUDA_ERROR_INVALID_VALUE;
    ob_range *range = ob_range_add(thread, base, bytesize, OB_RANGE_REGISTERED, context, &context->node);
    if (range == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    range->is_anonymous = mappings.anonymous && mappings.unshared;
    range->is_shared_mapping = !mappings.unshared;
    ob_shared_mapping_ranges += range->is_shared_mapping;
    return set_up(thread, range, Flags, let_go_of_registered);
}

CUresult ob_cuMemHostUnregister(ob_thread *thread, void *p)
{
    ob_range *range = ob_range_at(ob_handle_of(p));
    if (range == NULL && p != NULL)
        return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    if (range == NULL || range->kind != OB_RANGE_REGISTERED || range->base != ob_handle_of(p))
        return CUDA_ERROR_INVALID_VALUE;
    return retire(thread, range);
}

CUresult ob_cuMemHostGetDevicePointer_v2(ob_thread *thread, CUdeviceptr *pdptr, void *p, unsigned int Flags)
{
    ob_range *range = ob_range_at(ob_handle_of(p));
    bool on_host = range != NULL && ob_range_is_on_client(range);
    bool is_first = on_host && range->kind == OB_RANGE_PINNED && !ob_range_has_mirror(thread, range);
    CUresult result =
        on_host && pdptr != NULL && Flags == 0 ? ob_mirror_share(thread, range) : CUDA_ERROR_INVALID_VALUE;
    if (ob_unlikely(ob_is_relaxed) && result == CUDA_SUCCESS && is_first)
        ob_relaxed_note_mapped(thread, range->base, range->size);
    if (result == CUDA_SUCCESS)
        *pdptr = ob_handle_of(p);
    return result;
}

CUresult ob_cuMemHostGetFlags(ob_thread *thread, unsigned int *pFlags, void *p)
{
    (void)thread;
    const ob_range *range = ob_range_at(ob_handle_of(p));
    if (range == NULL || !ob_range_is_host(range) || pFlags == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    *pFlags = ob_range_is_read_only(range) ? range->flags & ~(unsigned)CU_MEMHOSTREGISTER_READ_ONLY : range->flags;
    return CUDA_SUCCESS;
}
