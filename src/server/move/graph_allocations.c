#include "server/move/graph_allocations.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/sorted.h"
#include "base/table.h"
#include "server/core/outbox.h"
#include "server/handover/contexts.h"
#include "server/handover/obstacle.h"
#include "server/handover/outlet.h"
#include "server/placement/graph_placement.h"
#include "server/quota/books.h"

#define WHAT "its graph memory"

enum { GRANULE = 512 };

typedef struct allocation {
    uint64_t address, size;
} allocation;

static ob_driver_functions inner;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_region range;
static ob_table addresses; /* that a node has been given */

/* ---- Following allocation nodes ---- */

/* The first lies at the start of the range. */
static void note(CUdeviceptr address, CUdevice device)
{
    pthread_mutex_lock(&lock);
    size_t total = 0;
    if (range.size == 0 && ob_unmetered.cuDeviceTotalMem_v2(&total, device) == CUDA_SUCCESS)
        range = (ob_region){ob_region_serial_at(address), OB_REGION_GRAPH_RANGE, .address = address,
                            .size = ob_align_up(2 * total, OB_RANGE_STEP),
                            .properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
    if (range.address % OB_RANGE_STEP != 0 || address - range.address >= range.size ||
        device != range.properties.location.id)
        ob_move_forbid("it has used graph memory in several places");
    else if (!ob_table_put(&addresses, address, ob_pointer_to(address)))
        ob_move_forbid("the server ran out of memory");
    pthread_mutex_unlock(&lock);
}

static CUresult add_node(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *edges,
                         size_t count, CUgraphNodeParams *params)
{
    CUresult result = inner.cuGraphAddNode_v2(node, graph, after, edges, count, params);
    if (result != CUDA_SUCCESS || params->type != CU_GRAPH_NODE_TYPE_MEM_ALLOC)
        return result;
    if (ob_plan_keeps_pool(&params->alloc.poolProps))
        note(params->alloc.dptr, params->alloc.poolProps.location.id);
    else
        ob_move_forbid("it has used host or managed memory in a graph");
    return result;
}

/* Outside a capture, the client shares a plain pool's memory out by itself. */
static CUresult note_pooled(CUresult result, const CUdeviceptr *address, size_t size, CUstream stream)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUdevice device;
    if (result != CUDA_SUCCESS || size == 0)
        return result;
    inner.cuStreamIsCapturing(stream, &status);
    if (status != CU_STREAM_CAPTURE_STATUS_NONE && inner.cuCtxGetDevice(&device) == CUDA_SUCCESS)
        note(*address, device);
    else
        ob_move_forbid("it has used a shareable, host or managed pool");
    return result;
}

static CUresult allocate(CUdeviceptr *address, size_t size, CUstream stream)
{
    return note_pooled(inner.cuMemAllocAsync(address, size, stream), address, size, stream);
}

static CUresult allocate_from_pool(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream)
{
    return note_pooled(inner.cuMemAllocFromPoolAsync(address, size, pool, stream), address, size, stream);
}

void ob_graph_allocations_start(void)
{
    inner = ob_driver;
    ob_driver.cuGraphAddNode_v2 = add_node;
    ob_driver.cuMemAllocAsync = allocate;
    ob_driver.cuMemAllocFromPoolAsync = allocate_from_pool;
}

/* The size is zero unless a live allocation starts there. */
static CUresult find_live(uint64_t address, size_t *size)
{
    CUdeviceptr start = 0;
    CUresult result = ob_driver.cuMemGetAddressRange_v2(&start, size, address);
    if (result != CUDA_SUCCESS || start != address)
        *size = 0;
    return result != CUDA_ERROR_NOT_FOUND ? result : CUDA_SUCCESS;
}

/* ---- Leaving ---- */

ob_status ob_graph_allocations_add_range(ob_buffer *regions, ob_error *error)
{
    pthread_mutex_lock(&lock);
    ob_draft list = {*regions, false};
    if (range.size != 0)
        ob_draft_value(&list, &range, sizeof range);
    pthread_mutex_unlock(&lock);
    *regions = list.buffer;
    return list.has_failed ? ob_error_no_memory(error) : OB_OK;
}

static ob_status list_live(ob_draft *live, ob_error *error)
{
    CUresult result = CUDA_SUCCESS;
    ob_contexts_enter_any();
    for (size_t i = 0; result == CUDA_SUCCESS && i < addresses.capacity; i++) {
        size_t size = 0;
        if (addresses.slots[i].key != 0 && (result = find_live(addresses.slots[i].key, &size)) == CUDA_SUCCESS &&
            size > 0)
            ob_draft_value(live, &(allocation){addresses.slots[i].key, size}, sizeof(allocation));
    }
    return ob_move_check(live->has_failed ? CUDA_ERROR_OUT_OF_MEMORY : result, "find " WHAT, error);
}

ob_status ob_graph_allocations_send(ob_error *error)
{
    ob_draft live = {0};
    ob_status status = list_live(&live, error);
    if (status == OB_OK)
        return ob_outlet_send(OB_RECORD_GRAPH_ALLOCATIONS, &live, error);
    ob_buffer_free(&live.buffer);
    return status;
}

ob_status ob_graph_allocations_send_bytes(ob_error *error)
{
    ob_draft live = {0};
    void *piece = malloc(OB_MOVE_PIECE);
    ob_status status = piece != NULL ? list_live(&live, error) : ob_error_no_memory(error);
    for (size_t i = 0; i < live.buffer.size / sizeof(allocation); i++) {
        allocation each = ((const allocation *)live.buffer.bytes)[i];
        for (size_t done = 0, size; status == OB_OK && done < each.size; done += size) {
            size = ob_min(each.size - done, OB_MOVE_PIECE);
            status = ob_move_check(ob_driver.cuMemcpyDtoH_v2(piece, each.address + done, size), "read " WHAT, error);
            if (status == OB_OK)
                status = ob_outlet_send_piece(OB_RECORD_GRAPH_BYTES, each.address + done, piece, size, error);
        }
    }
    free(piece);
    ob_buffer_free(&live.buffer);
    return status;
}

/* ---- Arriving ---- */

static ob_sorted wanted; /* the live allocations, by their ends */

static allocation *wanted_from(uint64_t address)
{
    return ob_sorted_above(&wanted, address);
}

static bool is_wanted(uint64_t address)
{
    const allocation *found = wanted_from(address);
    return found != NULL && found->address == address;
}

static uint64_t end_of(const allocation *each)
{
    return each->address + each->size;
}

void ob_graph_allocations_take(ob_reader *record)
{
    while (ob_reader_has_more(record)) {
        allocation *added = ob_arrival_allocate(1, sizeof *added);
        ob_get_value(record, added, sizeof *added);
        const allocation *next = wanted_from(added->address);
        uint64_t offset = added->address - range.address;
        if (offset >= range.size || added->size - 1 >= range.size - offset ||
            (next != NULL && next->address < end_of(added)))
            ob_arrival_refuse();
        ob_arrival_must(ob_sorted_add(&wanted, end_of(added), added) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY, WHAT);
    }
}

static void do_nothing(void *unused)
{
    (void)unused;
}

static void silence(CUgraphExec exec, const ob_plan *plan) // NOLINT(misc-no-recursion): as deep as a plan may be
{
    for (const ob_plan_node *node = plan->nodes; node < plan->nodes + plan->count; node++) {
        CUgraphNodeParams host;
        switch (node->settings.type) {
        case CU_GRAPH_NODE_TYPE_KERNEL:
        case CU_GRAPH_NODE_TYPE_MEMCPY:
        case CU_GRAPH_NODE_TYPE_MEMSET:
            ob_arrival_must(ob_driver.cuGraphNodeSetEnabled(exec, node->real, false), WHAT);
            break;
        case CU_GRAPH_NODE_TYPE_HOST:
            memset(&host, 0, sizeof host);
            host.type = CU_GRAPH_NODE_TYPE_HOST;
            host.host.fn = do_nothing;
            ob_arrival_must(ob_driver.cuGraphExecNodeSetParams(exec, node->real, &host), WHAT);
            break;
        case CU_GRAPH_NODE_TYPE_GRAPH:
            silence(exec, node->child);
            break;
        case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
            ob_outbox_give_up("it cannot rebuild memory from a graph that records events or has a batch node");
        default:
            break;
        }
    }
}

/* Only a launch makes them, so the graph is launched with nothing else to do. */
static void launch_for_memory(CUgraph graph)
{
    ob_plan *plan;
    ob_arrival_must(ob_plan_read(graph, &plan) == NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE, WHAT);
    CUgraphExec exec;
    ob_arrival_must(ob_driver.cuGraphInstantiateWithFlags(&exec, graph, 0), WHAT);
    silence(exec, plan);
    ob_arrival_must(ob_driver.cuGraphLaunch(exec, NULL), WHAT);
    ob_arrival_must(ob_driver.cuCtxSynchronize(), WHAT);
    ob_arrival_must(ob_driver.cuGraphExecDestroy(exec), WHAT);
    for (const ob_plan_node *node = plan->nodes; node < plan->nodes + plan->count; node++) {
        size_t size = 0;
        if (node->settings.type == CU_GRAPH_NODE_TYPE_MEM_ALLOC && !is_wanted(node->settings.allocation.dptr))
            ob_arrival_must(find_live(node->settings.allocation.dptr, &size), WHAT);
        if (size > 0)
            ob_arrival_must(ob_driver.cuMemFree_v2(node->settings.allocation.dptr), WHAT);
    }
    ob_plan_free(plan);
}

void ob_graph_allocations_revive(CUgraph graph, const ob_plan *sent)
{
    bool has_wanted = false;
    for (const ob_plan_node *node = sent->nodes; node < sent->nodes + sent->count; node++)
        has_wanted |= node->settings.type == CU_GRAPH_NODE_TYPE_MEM_ALLOC && is_wanted(node->settings.allocation.dptr);
    if (has_wanted)
        launch_for_memory(graph);
}

static CUgraphNode allocate_after(CUgraph graph, CUgraphNode last, uint64_t address, size_t size)
{
    CUDA_MEM_ALLOC_NODE_PARAMS_v2 described = ob_graph_placement_describe(address, size);
    return size > 0 ? ob_place_graph_allocation(graph, &last, last != NULL, &described) : last;
}

/* Those that share steps come back together. A graph takes all those steps, frees them, and fills them from the start.
 */
void ob_graph_allocations_revive_orphan(uint64_t address)
{
    if (!is_wanted(address) || ob_graph_placement_is_taken(address))
        return;
    uint64_t start = address & ~(OB_RANGE_STEP - 1), end = start + OB_RANGE_STEP;
    while (wanted_from(start)->address < start)
        start = wanted_from(start)->address & ~(OB_RANGE_STEP - 1);
    for (const allocation *each = wanted_from(start); each != NULL && each->address < end;
         each = wanted_from(end_of(each)))
        end = ob_max(end, ob_align_up(end_of(each), OB_RANGE_STEP));
    CUgraph graph;
    ob_arrival_must(ob_driver.cuGraphCreate(&graph, 0), WHAT);
    CUgraphNode whole = allocate_after(graph, NULL, start, end - start), last;
    ob_arrival_must(ob_driver.cuGraphAddMemFreeNode(&last, graph, &whole, 1, start), WHAT);
    for (const allocation *each; (each = wanted_from(start)) != NULL && each->address < end;) {
        last = allocate_after(graph, last, start, each->address - start);
        last = allocate_after(graph, last, each->address, each->size);
        start = ob_align_up(end_of(each), GRANULE);
    }
    launch_for_memory(graph);
    ob_arrival_must(ob_driver.cuGraphDestroy(graph), WHAT);
}

void ob_graph_allocations_take_bytes(ob_reader *record)
{
    uint64_t address = ob_get_word(record);
    size_t size = (size_t)(record->end - record->at), found;
    const allocation *holder = wanted_from(address);
    if (holder == NULL || address < holder->address || size > end_of(holder) - address)
        ob_arrival_refuse();
    if (address == holder->address) {
        ob_contexts_enter_any();
        ob_graph_allocations_revive_orphan(address);
        ob_arrival_must(find_live(address, &found), WHAT);
        ob_arrival_must(found == holder->size ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND, WHAT);
    }
    ob_arrival_must(ob_driver.cuMemcpyHtoD_v2(address, record->at, size), WHAT);
    record->at = record->end;
}

void ob_graph_allocations_end_arrival(void)
{
    for (allocation *each; (each = wanted_from(0)) != NULL; free(each))
        ob_sorted_remove(&wanted, end_of(each));
    ob_graph_placement_end();
}
