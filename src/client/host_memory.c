#include "client/host_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include "client/mirror.h"
#include "client/session.h"
#include "client/tickets.h"
#include "client/window.h"
#include "generated/client_calls.h"
#include "protocol/window.h"

enum { HUGE_PAGE = 2 << 20 };

/* Bounds of all the memory that was ever registered, so that a scan can pass over most words without a search. */
static uint64_t registered_start = UINT64_MAX, registered_end;
static bool any_pinned;

CUresult ob_host_memory_scan(ob_thread *thread, const void *bytes, size_t size)
{
    if (!any_pinned && registered_end == 0)
        return CUDA_SUCCESS;
    uint64_t zone = ob_the_session.window + OB_HOST_ZONE;
    for (size_t at = 0; at + sizeof(uint64_t) <= size; at += sizeof(uint64_t)) {
        uint64_t word;
        memcpy(&word, (const uint8_t *)bytes + at, sizeof word);
        if (ob_likely(word - zone >= OB_WORKER_ZONE - OB_HOST_ZONE &&
                      (word >= registered_end || word < registered_start)))
            continue;
        ob_range *range = ob_range_at(word);
        CUresult result = range != NULL && ob_range_is_host(range) ? ob_mirror_share(thread, range) : CUDA_SUCCESS;
        if (result != CUDA_SUCCESS)
            return result;
    }
    return CUDA_SUCCESS;
}

static size_t whole_pages(size_t size)
{
    return ob_align_up(size, (size_t)sysconf(_SC_PAGESIZE));
}

/* Goes round the window's host zone, so that a freed address is not soon used again. Zero if there is no room. */
static uint64_t find_addresses(size_t size)
{
    static uint64_t next;
    uint64_t start = ob_the_session.window + OB_HOST_ZONE, end = ob_the_session.window + OB_WORKER_ZONE;
    size_t alignment = size >= HUGE_PAGE ? HUGE_PAGE : whole_pages(1);
    for (int lap = 0; lap < 2; lap++, next = start) {
        for (uint64_t at = ob_align_up(ob_max(next, start), alignment); at < end && size <= end - at;) {
            const ob_range *taken = ob_range_from(at);
            if (taken == NULL || taken->base >= at + size) {
                next = at + size;
                return at;
            }
            at = ob_align_up(taken->base + taken->size, alignment);
        }
    }
    return 0;
}

static void unmap_pinned(ob_range *range)
{
    ob_window_clear(range->base, whole_pages(range->size));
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

    size_t size = bytesize < OB_WINDOW_SIZE ? whole_pages(bytesize) : OB_WINDOW_SIZE;
    uint64_t base = find_addresses(size);
    if (base == 0)
        return CUDA_ERROR_OUT_OF_MEMORY;
    void *memory =
        mmap(ob_pointer_to(base), size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    ob_range *range =
        memory != MAP_FAILED ? ob_range_add(base, bytesize, OB_RANGE_PINNED, context, &context->node) : NULL;
    if (range == NULL) {
        ob_window_clear(base, size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    madvise(memory, size, MADV_HUGEPAGE);
    range->flags = Flags | CU_MEMHOSTALLOC_DEVICEMAP;
    range->let_go = unmap_pinned;
    any_pinned = true;
    *pp = memory;
    return CUDA_SUCCESS;
}

CUresult ob_cuMemAllocHost_v2(ob_thread *thread, void **pp, size_t bytesize)
{
    return ob_cuMemHostAlloc(thread, pp, bytesize, 0);
}

/* Waits for the device, as the driver does, and for copies from other contexts that still use the memory. */
static CUresult retire(ob_thread *thread, ob_range *range)
{
    CUresult result = ob_context_synchronize(thread, range->context);
    if (result == CUDA_SUCCESS)
        result = ob_commands_flush();
    if (result == CUDA_SUCCESS)
        result = ob_ticket_await_all(thread, &range->pending_downloads);
    if (result == CUDA_SUCCESS)
        ob_range_remove(range);
    return result;
}

CUresult ob_cuMemFreeHost(ob_thread *thread, void *p)
{
    if (p == NULL)
        return CUDA_SUCCESS;
    ob_range *range = ob_range_at(ob_handle_of(p));
    if (range == NULL || range->kind != OB_RANGE_PINNED || range->base != ob_handle_of(p))
        return CUDA_ERROR_INVALID_VALUE;
    return retire(thread, range);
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
    if (base - ob_the_session.window < OB_WINDOW_SIZE)
        return CUDA_ERROR_INVALID_VALUE;
    ob_range *range = ob_range_add(base, bytesize, OB_RANGE_REGISTERED, context, &context->node);
    if (range == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    range->flags = Flags | CU_MEMHOSTREGISTER_DEVICEMAP;
    registered_start = ob_min(registered_start, base);
    registered_end = ob_max(registered_end, base + bytesize);
    return CUDA_SUCCESS;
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

static ob_range *host_range_at(const void *address)
{
    ob_range *range = ob_range_at(ob_handle_of(address));
    return range != NULL && ob_range_is_host(range) ? range : NULL;
}

CUresult ob_cuMemHostGetDevicePointer_v2(ob_thread *thread, CUdeviceptr *pdptr, void *p, unsigned int Flags)
{
    ob_range *range = host_range_at(p);
    CUresult result =
        range != NULL && pdptr != NULL && Flags == 0 ? ob_mirror_share(thread, range) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        *pdptr = ob_handle_of(p);
    return result;
}

CUresult ob_cuMemHostGetFlags(ob_thread *thread, unsigned int *pFlags, void *p)
{
    (void)thread;
    const ob_range *range = host_range_at(p);
    if (range == NULL || pFlags == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    *pFlags = range->flags;
    return CUDA_SUCCESS;
}
