// NOLINTBEGIN(misc-no-recursion): graphs nest, up to MAX_DEPTH
#include "server/move/graph_plan.h"

#include <stdlib.h>

#include "base/table.h"
#include "protocol/cuda/module.h"
#include "server/core/handles.h"
#include "server/graph/graph.h"
#include "server/kernel/function.h"
#include "server/progress/host_call.h"

enum { MAX_DEPTH = 32 };

#define NO_MEMORY "a graph for which the server lacks memory"
#define UNREADABLE "a graph that the driver cannot describe"
#define STALE "a graph that uses something which was destroyed"

void ob_plan_free(ob_plan *plan)
{
    for (size_t i = 0; plan != NULL && i < plan->count; i++) {
        ob_buffer_free(&plan->nodes[i].payload.buffer);
        ob_buffer_free(&plan->nodes[i].attributes.buffer);
        ob_buffer_free(&plan->nodes[i].edges.buffer);
        ob_plan_free(plan->nodes[i].child);
    }
    free(plan);
}

/* ---- Reading ---- */

static void *name_of(ob_handle_kind kind, const void *real)
{
    return ob_pointer_to(ob_handles_name_of(kind, real));
}

static void note_packed(ob_draft *payload, void **extra)
{
    size_t size;
    const void *bytes = ob_function_find_packed(extra, &size);
    ob_draft_block(payload, bytes, bytes != NULL ? size : 0);
}

static const char *note_kernel(ob_plan_node *node, const CUDA_KERNEL_NODE_PARAMS_v3 *given)
{
    static _Thread_local uint8_t parameters[OB_MAX_PARAMETER_BYTES]; /* zeros between calls */
    CUDA_KERNEL_NODE_PARAMS *kept = &node->settings.kernel;
    if ((kept->func = name_of(OB_HANDLE_CUfunction, given->func)) == NULL &&
        (kept->func = name_of(OB_HANDLE_CUkernel, given->func)) == NULL &&
        (kept->kern = name_of(OB_HANDLE_CUkernel, given->kern)) == NULL)
        return STALE;
    memcpy(&kept->gridDimX, &given->gridDimX, 7 * sizeof(unsigned)); /* the grid, the block and shared memory */
    if ((node->settings.form = given->kernelParams == NULL && given->extra != NULL)) {
        note_packed(&node->payload, given->extra);
        return NULL;
    }
    size_t size;
    ob_handle function = kept->func != NULL ? ob_handle_of(kept->func) : ob_handle_of(kept->kern);
    if (ob_function_repack(function, given->kernelParams, parameters, sizeof parameters, &size) != CUDA_SUCCESS)
        return UNREADABLE;
    ob_draft_block(&node->payload, parameters, size);
    memset(parameters, 0, size);
    return NULL;
}

static const char *note_copy(CUDA_MEMCPY3D *kept, const CUDA_MEMCPY3D *given)
{
    memcpy(kept, given, sizeof *kept);
    bool from_array = kept->srcMemoryType == CU_MEMORYTYPE_ARRAY, to_array = kept->dstMemoryType == CU_MEMORYTYPE_ARRAY;
    kept->srcArray = from_array ? name_of(OB_HANDLE_CUarray, given->srcArray) : NULL;
    kept->dstArray = to_array ? name_of(OB_HANDLE_CUarray, given->dstArray) : NULL;
    return (from_array && kept->srcArray == NULL) || (to_array && kept->dstArray == NULL) ? STALE : NULL;
}

bool ob_plan_keeps_pool(const CUmemPoolProps *properties)
{
    return properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
           properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
}

static const char *note_allocation(ob_plan_node *node, const CUDA_MEM_ALLOC_NODE_PARAMS_v2 *given)
{
    node->settings.allocation.bytesize = given->bytesize;
    node->settings.allocation.dptr = given->dptr;
    ob_draft_block(&node->payload, given->accessDescs, given->accessDescCount * sizeof *given->accessDescs);
    return ob_plan_keeps_pool(&given->poolProps) ? NULL : "host or managed memory in a graph";
}

static const char *note_settings(ob_plan_node *node, const CUgraphNodeParams *given)
{
    ob_node_settings *kept = memset(&node->settings, 0, sizeof node->settings);
    node->payload.buffer.size = 0;
    switch (kept->type = given->type) {
    case CU_GRAPH_NODE_TYPE_EMPTY:
    case CU_GRAPH_NODE_TYPE_GRAPH:
        return NULL;
    case CU_GRAPH_NODE_TYPE_KERNEL:
        return note_kernel(node, &given->kernel);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return note_copy(&kept->copy, &given->memcpy.copyParams);
    case CU_GRAPH_NODE_TYPE_MEMSET:
        memcpy(&kept->fill, &given->memset, sizeof kept->fill);
        return NULL;
    case CU_GRAPH_NODE_TYPE_HOST:
        kept->form = given->host.fn == ob_staged_copy_stage;
        kept->host.userData = given->host.userData;
        return kept->form || given->host.fn == ob_host_call_stand_in ? NULL : UNREADABLE;
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        return (kept->event = name_of(OB_HANDLE_CUevent, given->eventWait.event)) != NULL ? NULL : STALE;
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        kept->batch.flags = given->memOp.flags;
        ob_draft_block(&node->payload, given->memOp.paramArray, given->memOp.count * sizeof *given->memOp.paramArray);
        return NULL;
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        return note_allocation(node, &given->alloc);
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
        kept->freed = given->free.dptr;
        return NULL;
    default:
        return "a graph with conditional nodes";
    }
}

const char *ob_plan_set_node(ob_plan_node *node, const CUgraphNodeParams *params)
{
    const char *obstacle = note_settings(node, params);
    return obstacle == NULL && node->payload.has_failed ? NO_MEMORY : obstacle;
}

/* Each type's newest struct begins with its older one. */
static CUresult get_params(CUgraphNode real, CUgraphNodeParams *p)
{
    CUresult result = ob_driver.cuGraphNodeGetType(real, &p->type);
    switch (result == CUDA_SUCCESS ? p->type : CU_GRAPH_NODE_TYPE_EMPTY) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        return ob_driver.cuGraphKernelNodeGetParams_v2(real, (CUDA_KERNEL_NODE_PARAMS *)&p->kernel);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return ob_driver.cuGraphMemcpyNodeGetParams(real, &p->memcpy.copyParams);
    case CU_GRAPH_NODE_TYPE_MEMSET:
        return ob_driver.cuGraphMemsetNodeGetParams(real, (CUDA_MEMSET_NODE_PARAMS *)&p->memset);
    case CU_GRAPH_NODE_TYPE_HOST:
        return ob_driver.cuGraphHostNodeGetParams(real, (CUDA_HOST_NODE_PARAMS *)&p->host);
    case CU_GRAPH_NODE_TYPE_GRAPH:
        return ob_driver.cuGraphChildGraphNodeGetGraph(real, &p->graph.graph);
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
        return ob_driver.cuGraphEventWaitNodeGetEvent(real, &p->eventWait.event);
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        return ob_driver.cuGraphEventRecordNodeGetEvent(real, &p->eventRecord.event);
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        return ob_driver.cuGraphBatchMemOpNodeGetParams(real, (CUDA_BATCH_MEM_OP_NODE_PARAMS *)&p->memOp);
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        return ob_driver.cuGraphMemAllocNodeGetParams(real, (CUDA_MEM_ALLOC_NODE_PARAMS *)&p->alloc);
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
        return ob_driver.cuGraphMemFreeNodeGetParams(real, &p->free.dptr);
    default:
        return result;
    }
}

/* None holds a handle. */
static const CUlaunchAttributeID kept_attributes[] = {CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW,
                                                      CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
                                                      CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                                      CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
                                                      CU_LAUNCH_ATTRIBUTE_PRIORITY,
                                                      CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP,
                                                      CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
                                                      CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION,
                                                      CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT};

bool ob_plan_keeps_attribute(CUlaunchAttributeID id)
{
    for (size_t i = 0; i < OB_COUNT(kept_attributes); i++)
        if (kept_attributes[i] == id)
            return true;
    return false;
}

static void read_attributes(ob_plan_node *node)
{
    for (size_t i = 0; i < OB_COUNT(kept_attributes); i++) {
        CUlaunchAttribute attribute;
        memset(&attribute, 0, sizeof attribute);
        attribute.id = kept_attributes[i];
        if (ob_driver.cuGraphKernelNodeGetAttribute(node->real, kept_attributes[i], &attribute.value) == CUDA_SUCCESS)
            ob_draft_value(&node->attributes, &attribute, sizeof attribute);
    }
}

static const char *read_edges(ob_plan *plan, ob_plan_node *node, const ob_table *by_real)
{
    size_t count = 0;
    if (ob_driver.cuGraphNodeGetDependencies_v2(node->real, NULL, NULL, &count) != CUDA_SUCCESS)
        return UNREADABLE;
    CUgraphNode *earlier = calloc(count + 1, sizeof(CUgraphNode));
    CUgraphEdgeData *data = calloc(count + 1, sizeof *data);
    bool is_read =
        earlier != NULL && data != NULL &&
        (count == 0 || ob_driver.cuGraphNodeGetDependencies_v2(node->real, earlier, data, &count) == CUDA_SUCCESS);
    for (size_t i = 0; is_read && i < count; i++) {
        const ob_plan_node *from = ob_table_get(by_real, ob_handle_of(earlier[i]));
        if ((is_read = from != NULL))
            ob_draft_value(&node->edges, &(ob_plan_edge){(uint64_t)(from - plan->nodes), data[i]},
                           sizeof(ob_plan_edge));
    }
    free(earlier);
    free(data);
    return is_read && !node->edges.has_failed ? NULL : UNREADABLE;
}

static const char *read_graph(CUgraph graph, unsigned depth, ob_plan **plan);

static const char *read_node(ob_plan_node *node, unsigned depth)
{
    CUgraphNodeParams params;
    memset(&params, 0, sizeof params);
    node->name = ob_handles_name_of(OB_HANDLE_CUgraphNode, node->real);
    const char *obstacle =
        get_params(node->real, &params) == CUDA_SUCCESS ? ob_plan_set_node(node, &params) : UNREADABLE;
    if (obstacle != NULL)
        return obstacle;
    if (depth > 0 && (params.type == CU_GRAPH_NODE_TYPE_MEM_ALLOC || params.type == CU_GRAPH_NODE_TYPE_MEM_FREE))
        return "a child graph that allocates or frees";
    if (params.type == CU_GRAPH_NODE_TYPE_KERNEL)
        read_attributes(node);
    if (params.type == CU_GRAPH_NODE_TYPE_GRAPH)
        return read_graph(params.graph.graph, depth + 1, &node->child);
    return node->attributes.has_failed ? NO_MEMORY : NULL;
}

static const char *read_graph(CUgraph graph, unsigned depth, ob_plan **plan)
{
    size_t count = 0;
    if (depth == MAX_DEPTH || ob_driver.cuGraphGetNodes(graph, NULL, &count) != CUDA_SUCCESS)
        return UNREADABLE;
    CUgraphNode *nodes = calloc(count + 1, sizeof(CUgraphNode));
    ob_plan *made = *plan = calloc(1, sizeof *made + count * sizeof *made->nodes);
    const char *obstacle = nodes == NULL || made == NULL ? NO_MEMORY : NULL;
    if (obstacle == NULL && count > 0 && ob_driver.cuGraphGetNodes(graph, nodes, &(size_t){count}) != CUDA_SUCCESS)
        obstacle = UNREADABLE;
    if (obstacle == NULL)
        *made = (ob_plan){ob_handles_name_of(OB_HANDLE_CUgraph, graph), graph, count};
    ob_table by_real = {0};
    for (size_t i = 0; obstacle == NULL && i < count; i++) {
        made->nodes[i].real = nodes[i];
        obstacle = ob_table_put(&by_real, ob_handle_of(nodes[i]), &made->nodes[i]) ? read_node(&made->nodes[i], depth)
                                                                                   : NO_MEMORY;
    }
    for (size_t i = 0; obstacle == NULL && i < count; i++)
        obstacle = read_edges(made, &made->nodes[i], &by_real);
    ob_table_clear(&by_real, NULL);
    free(nodes);
    return obstacle;
}

const char *ob_plan_read(CUgraph graph, ob_plan **plan)
{
    *plan = NULL;
    const char *obstacle = read_graph(graph, 0, plan);
    if (obstacle != NULL) {
        ob_plan_free(*plan);
        *plan = NULL;
    }
    return obstacle;
}

/* ---- Comparing and changing ---- */

ob_plan_node *ob_plan_find(ob_plan *plan, CUgraphNode real)
{
    ob_plan_node *found = NULL;
    for (size_t i = 0; plan != NULL && found == NULL && i < plan->count; i++)
        found = plan->nodes[i].real == real ? &plan->nodes[i] : NULL;
    for (size_t i = 0; plan != NULL && found == NULL && i < plan->count; i++)
        found = ob_plan_find(plan->nodes[i].child, real);
    return found;
}

static bool are_equal(const ob_draft *a, const ob_draft *b)
{
    return a->buffer.size == b->buffer.size &&
           (a->buffer.size == 0 || memcmp(a->buffer.bytes, b->buffer.bytes, a->buffer.size) == 0);
}

static bool holds_for_pairs(const ob_plan *a, const ob_plan *b,
                            bool (*holds)(const ob_plan_node *, const ob_plan_node *))
{
    bool is_so = a->count == b->count;
    for (size_t i = 0; is_so && i < a->count; i++)
        is_so = holds(&a->nodes[i], &b->nodes[i]) &&
                (a->nodes[i].child == NULL || holds_for_pairs(a->nodes[i].child, b->nodes[i].child, holds));
    return is_so;
}

static bool is_alike(const ob_plan_node *a, const ob_plan_node *b)
{
    return a->settings.type == b->settings.type && are_equal(&a->edges, &b->edges);
}

/* Padding may differ. That costs an update that changes nothing, or the move if the graph allocates. */
static bool does_the_same(const ob_plan_node *a, const ob_plan_node *b)
{
    return memcmp((const uint8_t *)&a->settings, (const uint8_t *)&b->settings, sizeof a->settings) == 0 &&
           are_equal(&a->payload, &b->payload) && are_equal(&a->attributes, &b->attributes);
}

static bool is_same_node(const ob_plan_node *a, const ob_plan_node *b)
{
    return a->real == b->real;
}

bool ob_plan_is_alike(const ob_plan *a, const ob_plan *b)
{
    return holds_for_pairs(a, b, is_alike);
}

bool ob_plan_does_the_same(const ob_plan *a, const ob_plan *b)
{
    return holds_for_pairs(a, b, does_the_same);
}

bool ob_plan_has_same_nodes(const ob_plan *a, const ob_plan *b)
{
    return holds_for_pairs(a, b, is_same_node);
}

/* With a null `from`, the nodes become unknown. */
static void inherit_identity(ob_plan *to, const ob_plan *from)
{
    for (size_t i = 0; i < to->count; i++) {
        to->nodes[i].real = from != NULL ? from->nodes[i].real : NULL;
        to->nodes[i].is_disabled = from != NULL && from->nodes[i].is_disabled;
        if (to->nodes[i].child != NULL)
            inherit_identity(to->nodes[i].child, from != NULL ? from->nodes[i].child : NULL);
    }
}

bool ob_plan_update(ob_plan **plan, ob_plan *update)
{
    bool are_alike = ob_plan_is_alike(*plan, update);
    inherit_identity(update, are_alike ? *plan : NULL);
    ob_plan_free(*plan);
    *plan = update;
    return are_alike;
}

/* ---- Sending ---- */

void ob_plan_write(const ob_plan *plan, ob_draft *draft)
{
    ob_draft_word(draft, plan->name);
    ob_draft_word(draft, plan->count);
    for (const ob_plan_node *node = plan->nodes; node < plan->nodes + plan->count; node++) {
        ob_draft_word(draft, node->name);
        ob_draft_word(draft, node->is_disabled);
        ob_draft_value(draft, &node->settings, sizeof node->settings);
        ob_draft_block(draft, node->payload.buffer.bytes, node->payload.buffer.size);
        ob_draft_block(draft, node->attributes.buffer.bytes, node->attributes.buffer.size);
        ob_draft_block(draft, node->edges.buffer.bytes, node->edges.buffer.size);
        if (node->child != NULL)
            ob_plan_write(node->child, draft);
    }
}

static void parse_block(ob_reader *record, ob_draft *into)
{
    size_t size;
    const void *bytes = ob_get_block(record, &size);
    ob_draft_value(into, bytes, size);
    if (into->has_failed)
        ob_arrival_must(CUDA_ERROR_OUT_OF_MEMORY, "its graphs");
}

static ob_plan *parse(ob_reader *record, unsigned depth)
{
    ob_handle name = ob_get_word(record);
    uint64_t count = ob_get_word(record);
    if (depth == MAX_DEPTH || count > (size_t)(record->end - record->at) / sizeof(ob_node_settings))
        ob_arrival_refuse();
    ob_plan *plan = ob_arrival_allocate(1, sizeof *plan + count * sizeof *plan->nodes);
    *plan = (ob_plan){.name = name, .count = count};
    for (ob_plan_node *node = plan->nodes; node < plan->nodes + count; node++) {
        node->name = ob_get_word(record);
        node->is_disabled = ob_get_word(record) != 0;
        ob_get_value(record, &node->settings, sizeof node->settings);
        parse_block(record, &node->payload);
        parse_block(record, &node->attributes);
        parse_block(record, &node->edges);
        if (node->settings.type == CU_GRAPH_NODE_TYPE_GRAPH)
            node->child = parse(record, depth + 1);
    }
    if (record->failed)
        ob_arrival_refuse();
    return plan;
}

ob_plan *ob_plan_parse(ob_reader *record)
{
    return parse(record, 0);
}
// NOLINTEND(misc-no-recursion)
