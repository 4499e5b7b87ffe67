#include "graph_heap.h"

#include <sys/mman.h>

#include "packing.h"

enum { STEP = 32 << 20, GRANULE = 512, POISON = 0xdd };

#define RANGE_SIZE (2 * TD_DEVICE_MEMORY)

/* A graph's steps. It, its executable graphs and its live allocations each hold a reference. */
struct td_graph_heap {
    unsigned references;
    CUdeviceptr latest, next, end;
    td_graph_heap *next_unused;
};

static td_allocation *range; /* so kernels reach all of it at any time */
static td_graph_heap *owners[RANGE_SIZE / STEP];
static td_graph_heap *unused; /* each keeps its steps until a new graph takes it over */
static td_object live;        /* owns the live allocations */

static void let_go(td_graph_heap *heap)
{
    if (heap != NULL && --heap->references == 0) {
        heap->next_unused = unused;
        unused = heap;
    }
}

static td_graph_heap *take_heap(void)
{
    td_graph_heap *heap = unused != NULL ? unused : td_allocate(sizeof *heap);
    unused = heap->next_unused;
    for (size_t step = 0; step < OB_COUNT(owners); step++)
        owners[step] = owners[step] != heap ? owners[step] : NULL;
    *heap = (td_graph_heap){.references = 1};
    return heap;
}

static void release_live(void *allocation)
{
    let_go(((td_allocation *)allocation)->source);
    free(allocation);
}

static const td_kind live_kind = {release_live};

void td_graph_heap_share(CUgraph graph, CUgraph source)
{
    td_graph_heap *old = graph->heap;
    graph->heap = source != NULL ? source->heap : NULL;
    if (graph->heap != NULL)
        graph->heap->references++;
    let_go(old);
}

td_allocation *td_live_allocation_at(CUdeviceptr address)
{
    td_allocation *found = td_allocation_at(address);
    if (found == NULL || found != range)
        return found;
    TD_FOR_CHILDREN (td_allocation *, each, &live, &live_kind)
        if (address - each->start < each->size)
            return each;
    return NULL;
}

static CUresult run_free(const td_work *work, CUstream stream)
{
    (void)stream;
    TD_LOCKED();
    td_allocation *allocation = td_live_allocation_at((CUdeviceptr)work->word.address);
    TD_VALID(allocation != NULL);
    td_object_destroy(allocation);
    return CUDA_SUCCESS;
}

/* Every launch frees what the last one left, as if with AUTO_FREE_ON_LAUNCH. Its executable graph must still be there.
 */
static CUresult run_allocation(const td_work *work, CUstream stream)
{
    run_free(work, stream);
    TD_LOCKED();
    td_allocation *added = td_object_create(&live_kind, sizeof *added, &live);
    added->start = (CUdeviceptr)memset(work->word.address, POISON, work->word.value);
    added->size = work->word.value;
    added->device = range->device;
    added->origin = TD_POOLED;
    added->id = td_next_id();
    td_graph_heap *heap = added->source = owners[(added->start - range->start) / STEP];
    heap->references++;
    return CUDA_SUCCESS;
}

bool td_graph_heap_prepare_free(td_work *work, CUdeviceptr address)
{
    if (range == NULL || td_allocation_at(address) != range)
        return false;
    work->run = run_free;
    work->word.address = (void *)address;
    return true;
}

static CUresult make_range(td_device *device)
{
    CUdeviceptr start = td_range_map(RANGE_SIZE, 0);
    TD_REQUIRE(start != 0 && mprotect((void *)start, RANGE_SIZE, PROT_READ | PROT_WRITE) == 0,
               CUDA_ERROR_OUT_OF_MEMORY);
    range = td_allocation_add(NULL, TD_POOLED, start, RANGE_SIZE);
    range->device = device;
    return CUDA_SUCCESS;
}

static CUresult grow(td_graph_heap *heap, size_t size)
{
    size_t count = ob_align_up(size, STEP) / STEP, end = 0;
    for (size_t free_steps = 0; free_steps < count; end++) {
        TD_REQUIRE(end < OB_COUNT(owners), CUDA_ERROR_OUT_OF_MEMORY);
        free_steps = owners[end] == NULL ? free_steps + 1 : 0;
    }
    for (size_t step = end - count; step < end; step++)
        owners[step] = heap;
    CUdeviceptr start = range->start + (end - count) * STEP;
    heap->next = heap->end == start ? heap->next : start;
    heap->end = start + count * STEP;
    return CUDA_SUCCESS;
}

/* It reuses only the latest allocation, when it directly follows the free of that. */
CUresult td_graph_heap_allocate(CUgraphNode node, td_device *device)
{
    CUgraph graph = (CUgraph)node->object.owner;
    if (range == NULL)
        TD_TRY(make_range(device));
    if (graph->heap == NULL)
        graph->heap = take_heap();
    td_graph_heap *heap = graph->heap;
    for (size_t i = 0; i < node->dependencies.count; i++) {
        const CUgraphNodeParams *earlier = &node->dependencies.items[i]->params;
        if (earlier->type == CU_GRAPH_NODE_TYPE_MEM_FREE && earlier->free.dptr == heap->latest)
            heap->next = heap->latest;
    }
    size_t size = node->params.alloc.bytesize;
    if (size > heap->end - heap->next)
        TD_TRY(grow(heap, size));
    node->params.alloc.dptr = heap->latest = heap->next;
    heap->next += ob_align_up(size, GRANULE);
    node->work->run = run_allocation;
    node->work->word.address = (void *)heap->latest;
    node->work->word.value = size;
    return CUDA_SUCCESS;
}
