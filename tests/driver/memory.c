/* Device, pinned, registered and managed memory. All of it is ordinary memory of this process. */
#include <search.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "graph_heap.h"
#include "packing.h"
#include "stream.h"

enum { PITCH_ALIGNMENT = 512 };

static void *allocations;

static int compare_ranges(const void *left, const void *right)
{
    const td_allocation *a = left, *b = right;
    return a->start < b->start ? -(b->start - a->start >= a->size) : a->start - b->start >= b->size;
}

static void release(void *object)
{
    td_allocation *allocation = object;
    tdelete(allocation, &allocations, compare_ranges);
    if (allocation->let_go != NULL)
        allocation->let_go(allocation);
    if (allocation->file != 0)
        close(allocation->file);
    if (allocation->origin == TD_DEVICE)
        allocation->context->device->used_memory -= ob_align_up(allocation->size, TD_PAGE);
    if ((allocation->origin == TD_DEVICE || allocation->origin == TD_MANAGED) && td_packs)
        td_packed_give_back(allocation->start);
    else if (allocation->origin == TD_DEVICE || allocation->origin == TD_PINNED || allocation->origin == TD_MANAGED)
        munmap((void *)allocation->start, allocation->size);
    free(allocation);
}

static const td_kind allocation_kind = {release};

td_allocation *td_allocation_overlapping(CUdeviceptr start, size_t size)
{
    td_allocation key = {.start = start, .size = size};
    td_allocation **found = tfind(&key, &allocations, compare_ranges);
    return found != NULL ? *found : NULL;
}

static void (*visitor)(td_allocation *);

static void visit_node(const void *node, VISIT order, int depth)
{
    (void)depth;
    if (order == postorder || order == leaf)
        visitor(*(td_allocation *const *)node);
}

void td_allocations_visit(void (*visit)(td_allocation *))
{
    visitor = visit;
    twalk(allocations, visit_node);
}

td_allocation *td_allocation_add(CUcontext context, td_origin origin, CUdeviceptr start, size_t size)
{
    td_allocation *allocation = td_object_create(&allocation_kind, sizeof *allocation, context);
    allocation->context = context;
    allocation->device = context != NULL ? context->device : NULL;
    allocation->origin = origin;
    allocation->start = start;
    allocation->size = size;
    allocation->id = td_next_id();
    if (origin == TD_DEVICE)
        context->device->used_memory += ob_align_up(size, TD_PAGE);
    if (tsearch(allocation, &allocations, compare_ranges) == NULL)
        abort();
    return allocation;
}

static void *map_memory(size_t size)
{
    static uintptr_t used;
    const char *place = getenv("OUTBOARD_TEST_PLACE_AT");
    uintptr_t address = place != NULL ? strtoull(place, NULL, 0) + used : 0;
    used += ob_align_up(size, 2 << 20);
    if (place == NULL && size > 32 << 20) /* NVIDIA's driver first reserves addresses for these */
        address = td_range_map(ob_align_up(size, TD_PAGE), 0);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address != 0 ? MAP_FIXED : 0);
    return mmap((void *)address, size, PROT_READ | PROT_WRITE, flags, -1, 0);
}

CUresult td_allocation_map(CUcontext context, td_origin origin, size_t size, td_allocation **allocation)
{
    TD_VALID(size > 0);
    size_t room = TD_DEVICE_MEMORY - (origin == TD_DEVICE ? context->device->used_memory : 0);
    TD_REQUIRE(size <= room, CUDA_ERROR_OUT_OF_MEMORY);
    bool is_packed = td_packs && (origin == TD_DEVICE || origin == TD_MANAGED);
    td_packing kind = origin == TD_MANAGED ? TD_PACKS_MANAGED : TD_PACKS_BLOCKS;
    void *start = is_packed ? (void *)td_packed_take(context, kind, size) : map_memory(size);
    TD_REQUIRE(start != MAP_FAILED && start != NULL, CUDA_ERROR_OUT_OF_MEMORY);
    *allocation = td_allocation_add(context, origin, (CUdeviceptr)start, size);
    return CUDA_SUCCESS;
}

bool td_memory_reach(uintptr_t address, td_span *span)
{
    TD_LOCKED();
    const td_allocation *allocation = td_allocation_at(address);
    if (allocation == NULL) /* a GPU maps whole pages */
        allocation = td_allocation_overlapping(address & ~(uintptr_t)(TD_PAGE - 1), TD_PAGE);
    if (allocation == NULL || allocation->denied)
        return false;
    span->start = allocation->start & ~(uintptr_t)(TD_PAGE - 1);
    span->end = ob_align_up(allocation->start + allocation->size, TD_PAGE);
    return true;
}

CUresult td_allocation_fault_if_gone(CUdeviceptr address)
{
    return td_memory_reach(address, &(td_span){0}) ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS;
}

static CUresult allocate(void *address, size_t size, td_origin origin, unsigned flags)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(address != NULL);
    TD_TRY(td_capture_refuse_unsafe());
    td_allocation *allocation;
    TD_TRY(td_allocation_map(context, origin, size, &allocation));
    allocation->flags = flags;
    memcpy(address, &allocation->start, sizeof allocation->start);
    return CUDA_SUCCESS;
}

/* Waits for the owner's work first, as the real driver does. */
static CUresult give_back(CUdeviceptr address, unsigned origins, CUresult unknown)
{
    TD_ENTER_CONTEXT(context);
    if (address == 0)
        return origins == 1U << TD_REGISTERED ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
    TD_TRY(td_capture_refuse_unsafe());
    td_allocation *allocation = td_live_allocation_at(address);
    TD_REQUIRE(allocation != NULL, unknown);
    TD_VALID(allocation->start == address && (origins & 1U << allocation->origin) != 0);
    TD_TRY(td_context_drain(allocation->context != NULL ? allocation->context : context));
    TD_VALID(td_live_allocation_at(address) == allocation);
    td_object_destroy(allocation);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *available, size_t *total)
{
    TD_ENTER_CONTEXT(context);
    if (available != NULL)
        *available = TD_DEVICE_MEMORY - context->device->used_memory;
    if (total != NULL)
        *total = TD_DEVICE_MEMORY;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size)
{
    return allocate(address, size, TD_DEVICE, 0);
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned element_size)
{
    TD_VALID(pitch != NULL && (element_size == 4 || element_size == 8 || element_size == 16));
    size_t row = ob_align_up(width, PITCH_ALIGNMENT), size;
    TD_REQUIRE(!__builtin_mul_overflow(row, height, &size), CUDA_ERROR_OUT_OF_MEMORY);
    TD_TRY(allocate(address, size, TD_DEVICE, 0));
    *pitch = row;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags)
{
    TD_VALID(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
    return allocate(address, size, TD_MANAGED, flags);
}

/* Nothing here can move, so with OUTBOARD_TEST_SHOW_HINTS set a hint is printed. */
static CUresult take_hint(const char *what, int which, CUdeviceptr address, size_t size, CUdevice device)
{
    TD_LOCKED();
    const td_allocation *allocation = td_allocation_at(address);
    TD_VALID(td_allocation_holds(allocation, address, size));
    if (getenv("OUTBOARD_TEST_SHOW_HINTS") != NULL)
        fprintf(stderr, "%s %d: %zu bytes from %llu, device %d\n", what, which, size, address - allocation->start,
                device);
    return CUDA_SUCCESS;
}

#undef cuMemAdvise
#undef cuMemPrefetchAsync

CUresult cuMemAdvise(CUdeviceptr address, size_t size, CUmem_advise advice, CUdevice device)
{
    return take_hint("advice", (int)advice, address, size, device);
}

CUresult cuMemPrefetchAsync(CUdeviceptr address, size_t size, CUdevice device, CUstream stream)
{
    return take_hint("prefetch", (uintptr_t)stream > (uintptr_t)CU_STREAM_PER_THREAD, address, size, device);
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
    return give_back(address, 1U << TD_DEVICE | 1U << TD_MANAGED | 1U << TD_POOLED, CUDA_ERROR_INVALID_VALUE);
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags)
{
    TD_VALID(address != NULL && flags < 2 * CU_MEMHOSTALLOC_WRITECOMBINED);
    if (size == 0) {
        *address = NULL;
        return CUDA_SUCCESS;
    }
    return allocate(address, size, TD_PINNED, flags | CU_MEMHOSTALLOC_DEVICEMAP);
}

CUresult cuMemAllocHost_v2(void **address, size_t size)
{
    return cuMemHostAlloc(address, size, 0);
}

CUresult cuMemFreeHost(void *address)
{
    return give_back((CUdeviceptr)address, 1U << TD_PINNED, CUDA_ERROR_INVALID_VALUE);
}

CUresult cuMemHostRegister_v2(void *address, size_t size, unsigned flags)
{
    TD_ENTER_CONTEXT(context);
    CUdeviceptr start = (CUdeviceptr)address;
    TD_VALID(start != 0 && size > 0 && start + size > start && flags < 2 * CU_MEMHOSTREGISTER_READ_ONLY);
    TD_TRY(td_capture_refuse_unsafe());
    const td_allocation *other = td_allocation_overlapping(start, size);
    if (other != NULL)
        return other->origin == TD_REGISTERED ? CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED : CUDA_ERROR_INVALID_VALUE;
    size_t offset = start % TD_PAGE;
    TD_VALID(msync((char *)address - offset, size + offset, MS_ASYNC) == 0); /* fails unless all of it is mapped */
    td_allocation_add(context, TD_REGISTERED, start, size)->flags = flags | CU_MEMHOSTREGISTER_DEVICEMAP;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *address)
{
    return give_back((CUdeviceptr)address, 1U << TD_REGISTERED, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}
