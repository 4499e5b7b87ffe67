/* A graph reuses what its earlier nodes have freed. Failing that, it takes as many steps as the whole allocation needs,
 * from the low end of a gap. So each stretch that is not the session's yet is a plug: a graph of one node. */
#include "server/placement/graph_placement.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/sorted.h"
#include "server/core/outbox.h"
#include "server/memory/graph_memory.h"
#include "server/quota/books.h"

#define WHAT "its graph memory"

typedef struct plug {
    uint64_t start, end;
    CUgraph graph;
} plug;

static ob_region range;
static uint64_t used_end;  /* the driver has yet to hand out anything above it */
static ob_sorted plugs;    /* by their ends */
static ob_buffer sweepers; /* of CUgraph */

static _Noreturn void fail(uint64_t address)
{
    ob_outbox_give_up("its driver does not put graph memory at the session's addresses (%#" PRIx64 ")", address);
}

CUDA_MEM_ALLOC_NODE_PARAMS_v2 ob_graph_placement_describe(uint64_t address, size_t size)
{
    return (CUDA_MEM_ALLOC_NODE_PARAMS_v2){
        {CU_MEM_ALLOCATION_TYPE_PINNED, .location = range.properties.location}, .bytesize = size, .dptr = address};
}

static CUgraphNodeParams node_for(CUDA_MEM_ALLOC_NODE_PARAMS_v2 wanted)
{
    CUgraphNodeParams params;
    memset(&params, 0, sizeof params);
    params.type = CU_GRAPH_NODE_TYPE_MEM_ALLOC;
    params.alloc = wanted;
    params.alloc.dptr = 0;
    return params;
}

/* It is never launched, so it takes no memory and counts against no limit. */
static void add_plug(uint64_t start, uint64_t end)
{
    if (start == end)
        return;
    plug *added = ob_arrival_allocate(1, sizeof *added);
    *added = (plug){start, end, NULL};
    CUgraphNodeParams params = node_for(ob_graph_placement_describe(start, end - start));
    ob_arrival_must(ob_driver.cuGraphCreate(&added->graph, 0), WHAT);
    ob_arrival_must(ob_unmetered.cuGraphAddNode_v2(&(CUgraphNode){NULL}, added->graph, NULL, NULL, 0, &params), WHAT);
    ob_arrival_must(ob_sorted_add(&plugs, end, added) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY, WHAT);
    if (params.alloc.dptr != start)
        fail(start);
}

/* The driver takes a destroyed graph's steps back only at another graph's first allocation, and one graph's at a time.
 * A sweeper is such a graph, whose allocation fails. It stays, or the next would take back its nothing. */
static void destroy_and_sweep(CUgraph graph)
{
    CUgraph *sweeper = (CUgraph *)ob_buffer_extend(&sweepers, sizeof(CUgraph));
    if (sweeper == NULL)
        ob_outbox_give_up("the server is out of memory");
    ob_arrival_must(ob_driver.cuGraphCreate(sweeper, 0), WHAT);
    ob_arrival_must(ob_driver.cuGraphDestroy(graph), WHAT);
    CUgraphNodeParams params = node_for(ob_graph_placement_describe(0, range.size + OB_RANGE_STEP));
    ob_unmetered.cuGraphAddNode_v2(&(CUgraphNode){NULL}, *sweeper, NULL, NULL, 0, &params);
}

static void pull(plug *gone)
{
    destroy_and_sweep(gone->graph);
    ob_sorted_remove(&plugs, gone->end);
    free(gone);
}

static plug *plug_at(uint64_t address)
{
    plug *found = ob_sorted_above(&plugs, address);
    return found != NULL && found->start <= address ? found : NULL;
}

bool ob_place_graph_range(const ob_region *wanted)
{
    if (range.size != 0)
        ob_arrival_refuse();
    range = *wanted;
    used_end = range.address;
    CUgraph first;
    CUgraphNodeParams params = node_for(ob_graph_placement_describe(range.address, 1));
    ob_arrival_must(ob_driver.cuGraphCreate(&first, 0), WHAT);
    CUresult result = ob_driver.cuGraphAddNode_v2(&(CUgraphNode){NULL}, first, NULL, NULL, 0, &params);
    if (result != CUDA_SUCCESS || params.alloc.dptr != range.address)
        return false;
    destroy_and_sweep(first);
    return true;
}

bool ob_graph_placement_is_taken(uint64_t address)
{
    return address < used_end && plug_at(address) == NULL;
}

/* Leaves the driver a gap at the steps that the allocation needs, and returns what must be plugged after it. They begin
 * where it leaves the steps that its graph has. */
static plug open_steps(uint64_t address, size_t size)
{
    uint64_t start = address & ~(OB_RANGE_STEP - 1);
    while (start < address + size && ob_graph_placement_is_taken(start))
        start += OB_RANGE_STEP;
    if (start >= address + size)
        return (plug){0};
    uint64_t end = start + ob_align_up(size, OB_RANGE_STEP);
    plug *holder = plug_at(start), gap = holder != NULL ? *holder : (plug){used_end, end, NULL};
    if (end > gap.end)
        fail(address);
    if (holder != NULL)
        pull(holder);
    add_plug(gap.start, start);
    used_end = ob_max(used_end, end);
    return (plug){end, gap.end, NULL};
}

CUgraphNode ob_place_graph_allocation(CUgraph graph, const CUgraphNode *after, size_t count,
                                      const CUDA_MEM_ALLOC_NODE_PARAMS_v2 *wanted)
{
    uint64_t offset = wanted->dptr - range.address;
    if (offset >= range.size || wanted->bytesize > range.size - offset)
        fail(wanted->dptr);
    plug rest = open_steps(wanted->dptr, wanted->bytesize);
    CUgraphNode added;
    CUgraphNodeParams params = node_for(*wanted);
    ob_arrival_must(ob_driver.cuGraphAddNode_v2(&added, graph, after, NULL, count, &params), WHAT);
    if (params.alloc.dptr != wanted->dptr)
        fail(wanted->dptr);
    add_plug(rest.start, rest.end);
    if (!ob_graph_memory_note(wanted->dptr, wanted->bytesize))
        ob_outbox_give_up("the server is out of memory");
    return added;
}

void ob_graph_placement_end(void)
{
    for (plug *each; (each = ob_sorted_above(&plugs, 0)) != NULL;)
        pull(each);
    for (size_t i = 0; i < sweepers.size / sizeof(CUgraph); i++)
        ob_driver.cuGraphDestroy(((CUgraph *)sweepers.bytes)[i]);
    ob_buffer_free(&sweepers);
}
