/* Adding, changing and reading nodes. There are no batch nodes, and only graph_heap.c frees an allocation node's
 * memory. */
#include "graph_heap.h"
#include "module.h"
#include "packing.h"

static CUresult issue(const CUgraphNodeParams *p, CUstream stream)
{
    const CUDA_KERNEL_NODE_PARAMS_v3 *k = &p->kernel;
    const CUDA_MEMSET_NODE_PARAMS_v2 *f = &p->memset;
    switch (p->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        return cuLaunchKernel(k->func != NULL ? k->func : (CUfunction)k->kern, k->gridDimX, k->gridDimY, k->gridDimZ,
                              k->blockDimX, k->blockDimY, k->blockDimZ, k->sharedMemBytes, stream, k->kernelParams,
                              k->extra);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return cuMemcpy3DAsync(&p->memcpy.copyParams, stream);
    case CU_GRAPH_NODE_TYPE_HOST:
        return cuLaunchHostFunc(stream, p->host.fn, p->host.userData);
    default:
        TD_VALID(f->elementSize == 1 || f->elementSize == 2 || f->elementSize == 4);
        return f->elementSize == 1   ? cuMemsetD2D8Async(f->dst, f->pitch, f->value, f->width, f->height, stream)
               : f->elementSize == 2 ? cuMemsetD2D16Async(f->dst, f->pitch, f->value, f->width, f->height, stream)
                                     : cuMemsetD2D32Async(f->dst, f->pitch, f->value, f->width, f->height, stream);
    }
}

/* Gets a node's work, with all its checks, by capturing the call that would queue it. Runs without the lock. */
static CUresult make_work(const CUgraphNodeParams *p, td_work **work)
{
    TD_VALID(p != NULL && (unsigned)p->type <= CU_GRAPH_NODE_TYPE_CONDITIONAL);
    TD_REQUIRE(p->type != CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, CUDA_ERROR_NOT_SUPPORTED);
    if (p->type > CU_GRAPH_NODE_TYPE_HOST) {
        *work = td_work_create(p->type, NULL, 0);
        return CUDA_SUCCESS;
    }
    CUstream stream;
    CUgraph graph = NULL;
    TD_TRY(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    stream->is_scratch = true;
    cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED);
    CUresult result = issue(p, stream);
    cuStreamEndCapture(stream, &graph);
    if (result == CUDA_SUCCESS && (graph == NULL || graph->nodes.count != 1))
        result = CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        *work = td_work_clone(graph->nodes.items[0]->work);
    cuGraphDestroy(graph);
    cuStreamDestroy(stream);
    return result;
}

static void free_work(td_work **work)
{
    free(*work);
}

/* Declares `work`, which lasts until the enclosing block ends, and takes the lock. */
#define ENTER_WITH_WORK(work, params)                                                                                  \
    td_work *work __attribute__((cleanup(free_work))) = NULL; /* NOLINT(bugprone-macro-parentheses) */                 \
    TD_TRY(make_work(params, &(work)));                                                                                \
    TD_ENTER()

static CUresult allocate(CUDA_MEM_ALLOC_NODE_PARAMS_v2 *wanted)
{
    td_allocation *allocation;
    CUcontext context = NULL;
    td_device *device;
    TD_VALID(wanted->bytesize > 0 && wanted->accessDescCount <= TD_MAX_DEVICES);
    if (wanted->poolProps.location.type == CU_MEM_LOCATION_TYPE_DEVICE)
        TD_TRY(td_device_find(wanted->poolProps.location.id, &device));
    for (size_t i = 0; i < wanted->accessDescCount; i++) {
        TD_VALID(wanted->accessDescs[i].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        TD_TRY(td_device_find(wanted->accessDescs[i].location.id, &device));
    }
    TD_TRY(td_context_resolve(&context));
    TD_TRY(td_allocation_map(context, TD_DEVICE, wanted->bytesize, &allocation));
    allocation->of_graph = true;
    wanted->dptr = allocation->start;
    return CUDA_SUCCESS;
}

/* 1 for the source, 2 for the target. */
static int pageable_ends(const CUgraphNodeParams *p)
{
    const CUDA_MEMCPY3D *c = &p->memcpy.copyParams;
    if (p->type != CU_GRAPH_NODE_TYPE_MEMCPY)
        return 0;
    CUdeviceptr from = c->srcMemoryType == CU_MEMORYTYPE_HOST ? (CUdeviceptr)c->srcHost : c->srcDevice;
    CUdeviceptr to = c->dstMemoryType == CU_MEMORYTYPE_HOST ? (CUdeviceptr)c->dstHost : c->dstDevice;
    return (c->srcMemoryType != CU_MEMORYTYPE_ARRAY && td_allocation_at(from) == NULL) |
           (c->dstMemoryType != CU_MEMORYTYPE_ARRAY && td_allocation_at(to) == NULL) << 1;
}

CUresult cuGraphAddNode_v2(CUgraphNode *added, CUgraph graph, const CUgraphNode *dependencies,
                           const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *p)
{
    ENTER_WITH_WORK(work, p);
    td_nodes earlier;
    TD_TRY(td_graph_take_nodes(graph, dependencies, count, &earlier));
    TD_VALID(added != NULL && p->reserved2 == 0);
    bool is_child = p->type == CU_GRAPH_NODE_TYPE_GRAPH, is_conditional = p->type == CU_GRAPH_NODE_TYPE_CONDITIONAL;
    TD_VALID(!is_child || td_object_is(p->graph.graph, &td_graph_kind));
    for (size_t i = 0; edges != NULL && i < count; i++)
        TD_REQUIRE(memcmp(&edges[i], &(CUgraphEdgeData){0}, sizeof *edges) == 0, CUDA_ERROR_NOT_SUPPORTED);
    TD_REQUIRE(!(is_child && p->graph.ownership != CU_GRAPH_CHILD_GRAPH_OWNERSHIP_CLONE) &&
                   !(is_conditional && (p->conditional.size > OB_COUNT((*added)->bodies) ||
                                        p->conditional.type == CU_GRAPH_COND_TYPE_WHILE)),
               CUDA_ERROR_NOT_SUPPORTED);
    td_device *device = NULL;
    if (p->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
        TD_TRY(td_packs ? td_device_find(p->alloc.poolProps.location.id, &device) : allocate(&p->alloc));
    if (p->type == CU_GRAPH_NODE_TYPE_MEM_FREE)
        td_graph_heap_prepare_free(work, p->free.dptr);
    CUgraphNode node = *added = td_graph_add(graph, td_work_clone(work), &earlier);
    node->params = *p;
    if (device != NULL) {
        TD_TRY(td_graph_heap_allocate(node, device));
        p->alloc.dptr = node->params.alloc.dptr;
    }
    for (size_t i = 0; p->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC && i < p->alloc.accessDescCount; i++)
        node->accesses[i] = p->alloc.accessDescs[i];
    node->pageable_ends = pageable_ends(p);
    if (is_child)
        node->bodies[0] = td_graph_clone(p->graph.graph, node);
    for (unsigned i = 0; is_conditional && i < p->conditional.size; i++) {
        node->bodies[i] = td_object_create(&td_graph_kind, sizeof(struct CUgraph_st), node);
        p->conditional.phGraph_out = node->bodies;
    }
    return CUDA_SUCCESS;
}

static CUgraphNode find_within(CUgraph graph, CUgraphNode original) // NOLINT(misc-no-recursion): as deep as graphs are
{
    CUgraphNode found = td_graph_find_clone(graph, original);
    for (size_t i = 0; found == NULL && i < graph->nodes.count; i++)
        if (graph->nodes.items[i]->bodies[0] != NULL)
            found = find_within(graph->nodes.items[i]->bodies[0], original);
    return found;
}

static CUresult find_in_exec(CUgraphExec exec, CUgraphNode *node)
{
    TD_VALID(td_object_is(exec, &td_graph_exec_kind) && td_object_is(*node, &td_node_kind));
    *node = find_within(exec->graph, *node);
    return *node != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult set(CUgraphNode node, const CUgraphNodeParams *p, const td_work *work)
{
    TD_VALID(td_object_is(node, &td_node_kind) && node->params.type == p->type);
    TD_VALID(p->type < CU_GRAPH_NODE_TYPE_MEM_ALLOC);
    if (p->type == CU_GRAPH_NODE_TYPE_GRAPH) {
        TD_VALID(td_object_is(p->graph.graph, &td_graph_kind));
        TD_TRY(td_graph_update(node->bodies[0], p->graph.graph, &(CUgraphExecUpdateResultInfo){0}));
    }
    free(node->work);
    free(node->pointers);
    node->pointers = NULL;
    node->work = td_work_clone(work);
    node->params = *p;
    node->pageable_ends = pageable_ends(p);
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeSetParams(CUgraphNode node, CUgraphNodeParams *p)
{
    ENTER_WITH_WORK(work, p);
    return set(node, p, work);
}

CUresult cuGraphExecNodeSetParams(CUgraphExec exec, CUgraphNode node, CUgraphNodeParams *p)
{
    ENTER_WITH_WORK(work, p);
    TD_TRY(find_in_exec(exec, &node));
    TD_VALID(pageable_ends(p) == node->pageable_ends);
    return set(node, p, work);
}

/* The general form of an older struct. */
static CUgraphNodeParams *general(CUgraphNodeParams *blank, size_t offset, const void *given, size_t size)
{
    if (given != NULL)
        memcpy((char *)blank + offset, given, size);
    return given != NULL ? blank : NULL;
}

#define GENERAL(kind, member, given)                                                                                   \
    general(&(CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_##kind}, offsetof(CUgraphNodeParams, member), given,       \
            sizeof(__typeof__(*(given))))

CUresult cuGraphAddKernelNode_v2(CUgraphNode *added, CUgraph graph, const CUgraphNode *after, size_t count,
                                 const CUDA_KERNEL_NODE_PARAMS *kernel)
{
    return cuGraphAddNode(added, graph, after, NULL, count, GENERAL(KERNEL, kernel, kernel));
}

CUresult cuGraphKernelNodeSetParams_v2(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *kernel)
{
    return cuGraphNodeSetParams(node, GENERAL(KERNEL, kernel, kernel));
}

CUresult cuGraphExecKernelNodeSetParams_v2(CUgraphExec exec, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *kernel)
{
    return cuGraphExecNodeSetParams(exec, node, GENERAL(KERNEL, kernel, kernel));
}

CUresult cuGraphAddMemcpyNode(CUgraphNode *added, CUgraph graph, const CUgraphNode *after, size_t count,
                              const CUDA_MEMCPY3D *copy, CUcontext context)
{
    (void)context;
    return cuGraphAddNode(added, graph, after, NULL, count, GENERAL(MEMCPY, memcpy.copyParams, copy));
}

CUresult cuGraphMemcpyNodeSetParams(CUgraphNode node, const CUDA_MEMCPY3D *copy)
{
    return cuGraphNodeSetParams(node, GENERAL(MEMCPY, memcpy.copyParams, copy));
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec exec, CUgraphNode node, const CUDA_MEMCPY3D *copy,
                                        CUcontext context)
{
    (void)context;
    return cuGraphExecNodeSetParams(exec, node, GENERAL(MEMCPY, memcpy.copyParams, copy));
}

CUresult cuGraphAddMemsetNode(CUgraphNode *added, CUgraph graph, const CUgraphNode *after, size_t count,
                              const CUDA_MEMSET_NODE_PARAMS *fill, CUcontext context)
{
    (void)context;
    return cuGraphAddNode(added, graph, after, NULL, count, GENERAL(MEMSET, memset, fill));
}

CUresult cuGraphMemsetNodeSetParams(CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS *fill)
{
    return cuGraphNodeSetParams(node, GENERAL(MEMSET, memset, fill));
}

CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec exec, CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS *fill,
                                        CUcontext context)
{
    (void)context;
    return cuGraphExecNodeSetParams(exec, node, GENERAL(MEMSET, memset, fill));
}

CUresult cuGraphAddHostNode(CUgraphNode *added, CUgraph graph, const CUgraphNode *after, size_t count,
                            const CUDA_HOST_NODE_PARAMS *host)
{
    return cuGraphAddNode(added, graph, after, NULL, count, GENERAL(HOST, host, host));
}

CUresult cuGraphHostNodeSetParams(CUgraphNode node, const CUDA_HOST_NODE_PARAMS *host)
{
    return cuGraphNodeSetParams(node, GENERAL(HOST, host, host));
}

CUresult cuGraphAddEmptyNode(CUgraphNode *added, CUgraph graph, const CUgraphNode *after, size_t count)
{
    return cuGraphAddNode(added, graph, after, NULL, count, &(CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_EMPTY});
}

CUresult cuGraphAddChildGraphNode(CUgraphNode *added, CUgraph graph, const CUgraphNode *after, size_t count,
                                  CUgraph child)
{
    return cuGraphAddNode(added, graph, after, NULL, count, GENERAL(GRAPH, graph, &child));
}

CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec exec, CUgraphNode node, CUgraph child)
{
    return cuGraphExecNodeSetParams(exec, node, GENERAL(GRAPH, graph, &child));
}

CUresult cuGraphAddMemAllocNode(CUgraphNode *added, CUgraph graph, const CUgraphNode *after, size_t count,
                                CUDA_MEM_ALLOC_NODE_PARAMS *wanted)
{
    TD_VALID(wanted != NULL);
    CUgraphNodeParams *p = GENERAL(MEM_ALLOC, alloc, wanted);
    TD_TRY(cuGraphAddNode(added, graph, after, NULL, count, p));
    wanted->dptr = p->alloc.dptr;
    return CUDA_SUCCESS;
}

CUresult cuGraphAddMemFreeNode(CUgraphNode *added, CUgraph graph, const CUgraphNode *after, size_t count,
                               CUdeviceptr address)
{
    return cuGraphAddNode(added, graph, after, NULL, count, GENERAL(MEM_FREE, free, &address));
}

CUresult cuGraphNodeSetEnabled(CUgraphExec exec, CUgraphNode node, unsigned enabled)
{
    TD_ENTER();
    TD_TRY(find_in_exec(exec, &node));
    TD_VALID(node->params.type < CU_GRAPH_NODE_TYPE_HOST);
    node->disabled = !enabled;
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetEnabled(CUgraphExec exec, CUgraphNode node, unsigned *enabled)
{
    TD_ENTER();
    TD_TRY(find_in_exec(exec, &node));
    TD_VALID(node->params.type < CU_GRAPH_NODE_TYPE_HOST && enabled != NULL);
    *enabled = !node->disabled;
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type)
{
    TD_ENTER();
    TD_VALID(td_object_is(node, &td_node_kind) && type != NULL);
    *type = node->params.type;
    return CUDA_SUCCESS;
}

#define ENTER_NODE(kind, argument)                                                                                     \
    TD_ENTER();                                                                                                        \
    TD_VALID(td_object_is(node, &td_node_kind) && node->params.type == CU_GRAPH_NODE_TYPE_##kind && (argument) != NULL)
#define ANSWER(kind, to, value)                                                                                        \
    ENTER_NODE(kind, to);                                                                                              \
    memcpy(to, &(value), sizeof(__typeof__(*(to))));                                                                   \
    return CUDA_SUCCESS

CUresult cuGraphKernelNodeGetParams_v2(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS *to)
{
    ENTER_NODE(KERNEL, to);
    const __typeof__(node->work->kernel) *k = &node->work->kernel;
    if (node->pointers == NULL) /* earlier answers stay good until the node is changed */
        node->pointers = td_allocate(k->code->parameter_count * sizeof(void *));
    for (size_t i = 0; i < k->code->parameter_count; i++)
        node->pointers[i] = node->work->payload + k->code->parameters[i].offset;
    *to = (CUDA_KERNEL_NODE_PARAMS){k->function, k->grid.x,       k->grid.y,      k->grid.z, k->block.x, k->block.y,
                                    k->block.z,  k->shared_bytes, node->pointers, NULL,      NULL,       NULL};
    return CUDA_SUCCESS;
}

/* A captured copy has a description here only if it is of one row. */
CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D *to)
{
    ENTER_NODE(MEMCPY, to);
    *to = node->params.memcpy.copyParams;
    const __typeof__(node->work->copy) *c = &node->work->copy;
    if (to->Depth == 0 && c->height == 1 && c->depth == 1 && c->from.start != NULL)
        *to = (CUDA_MEMCPY3D){.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                              .srcDevice = (CUdeviceptr)c->from.start,
                              .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                              .dstDevice = (CUdeviceptr)c->to.start,
                              .WidthInBytes = c->width,
                              .Height = 1,
                              .Depth = 1};
    return to->Depth > 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGraphMemsetNodeGetParams(CUgraphNode node, CUDA_MEMSET_NODE_PARAMS *to)
{
    ANSWER(MEMSET, to, node->work->fill);
}

CUresult cuGraphHostNodeGetParams(CUgraphNode node, CUDA_HOST_NODE_PARAMS *to)
{
    ANSWER(HOST, to, node->work->host);
}

CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph *to)
{
    ANSWER(GRAPH, to, node->bodies[0]);
}

CUresult cuGraphEventRecordNodeGetEvent(CUgraphNode node, CUevent *to)
{
    ANSWER(EVENT_RECORD, to, node->params.eventRecord);
}

CUresult cuGraphEventWaitNodeGetEvent(CUgraphNode node, CUevent *to)
{
    ANSWER(WAIT_EVENT, to, node->params.eventWait);
}

CUresult cuGraphMemAllocNodeGetParams(CUgraphNode node, CUDA_MEM_ALLOC_NODE_PARAMS *to)
{
    ENTER_NODE(MEM_ALLOC, to);
    memcpy(to, &node->params.alloc, sizeof *to);
    to->accessDescs = to->accessDescCount > 0 ? node->accesses : NULL;
    return CUDA_SUCCESS;
}

CUresult cuGraphMemFreeNodeGetParams(CUgraphNode node, CUdeviceptr *to)
{
    ANSWER(MEM_FREE, to, node->params.free);
}

CUresult cuGraphKernelNodeGetAttribute(CUgraphNode node, CUkernelNodeAttrID id, CUkernelNodeAttrValue *to)
{
    TD_REQUIRE(id == CU_LAUNCH_ATTRIBUTE_PRIORITY, CUDA_ERROR_NOT_SUPPORTED);
    ANSWER(KERNEL, to, node->priority);
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID id, const CUkernelNodeAttrValue *value)
{
    TD_REQUIRE(id == CU_LAUNCH_ATTRIBUTE_PRIORITY, CUDA_ERROR_NOT_SUPPORTED);
    ENTER_NODE(KERNEL, value);
    node->priority = *value;
    return CUDA_SUCCESS;
}
