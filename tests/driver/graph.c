/* Graphs, and the edges between their nodes. Edges carry no data here. */
#include <stdio.h>

#include "graph_heap.h"

bool td_nodes_contain(const td_nodes *nodes, CUgraphNode node)
{
    for (size_t i = nodes->count; i > 0; i--)
        if (nodes->items[i - 1] == node)
            return true;
    return false;
}

void td_nodes_add(td_nodes *nodes, CUgraphNode node)
{
    nodes->items = td_grow(nodes->items, nodes->count + 1, sizeof(CUgraphNode));
    nodes->items[nodes->count++] = node;
}

void td_nodes_merge(td_nodes *nodes, const td_nodes *more)
{
    for (size_t i = 0; i < more->count; i++)
        if (!td_nodes_contain(nodes, more->items[i]))
            td_nodes_add(nodes, more->items[i]);
}

void td_nodes_clear(td_nodes *nodes)
{
    free(nodes->items);
    *nodes = (td_nodes){0};
}

static void release_graph(void *object)
{
    td_graph_copy_references(object, NULL);
    td_graph_heap_share(object, NULL);
    td_nodes_clear(&((CUgraph)object)->nodes);
    free(object);
}

static void release_node(void *object)
{
    CUgraphNode node = object;
    td_nodes_clear(&node->dependencies);
    free(node->work);
    free(node->pointers);
    free(node);
}

const td_kind td_graph_kind = {release_graph}, td_node_kind = {release_node};

CUgraph td_graph_create(void)
{
    return td_object_create(&td_graph_kind, sizeof(struct CUgraph_st), NULL);
}

CUgraphNode td_graph_add(CUgraph graph, td_work *work, const td_nodes *dependencies)
{
    CUgraphNode node = td_object_create(&td_node_kind, sizeof *node, graph);
    node->work = work;
    node->params.type = work->type;
    node->id = td_next_id();
    if (work->type == CU_GRAPH_NODE_TYPE_MEM_FREE)
        node->params.free.dptr = (CUdeviceptr)work->word.address;
    td_nodes_merge(&node->dependencies, dependencies);
    td_nodes_add(&graph->nodes, node);
    return node;
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags)
{
    TD_ENTER();
    TD_VALID(graph != NULL && flags == 0);
    *graph = td_graph_create();
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph)
{
    TD_ENTER();
    TD_VALID(td_object_is(graph, &td_graph_kind) && graph->object.owner == NULL);
    td_object_destroy(graph);
    return CUDA_SUCCESS;
}

/* Checks a list of the graph's nodes. The result borrows the caller's array. */
CUresult td_graph_take_nodes(CUgraph graph, const CUgraphNode *given, size_t count, td_nodes *nodes)
{
    TD_VALID(td_object_is(graph, &td_graph_kind) && (given != NULL || count == 0));
    for (*nodes = (td_nodes){(CUgraphNode *)given, 0}; nodes->count < count; nodes->count++)
        TD_VALID(td_nodes_contain(&graph->nodes, given[nodes->count]) && !td_nodes_contain(nodes, given[nodes->count]));
    return CUDA_SUCCESS;
}

CUgraphNode td_graph_find_clone(CUgraph clone, CUgraphNode original)
{
    for (size_t i = 0; i < clone->nodes.count; i++)
        if (clone->nodes.items[i]->original == original->id)
            return clone->nodes.items[i];
    return NULL;
}

CUgraph td_graph_clone(CUgraph original, void *owner) // NOLINT(misc-no-recursion): as deep as the graphs are
{
    CUgraph clone = td_object_create(&td_graph_kind, sizeof *clone, owner);
    td_graph_copy_references(clone, original);
    td_graph_heap_share(clone, original);
    for (size_t i = 0; i < original->nodes.count; i++) {
        CUgraphNode from = original->nodes.items[i],
                    to = td_graph_add(clone, td_work_clone(from->work), &(td_nodes){0});
        to->params = from->params;
        to->pageable_ends = from->pageable_ends;
        to->priority = from->priority;
        memcpy(to->accesses, from->accesses, sizeof to->accesses);
        to->original = from->id;
        for (size_t body = 0; body < OB_COUNT(from->bodies) && from->bodies[body] != NULL; body++)
            to->bodies[body] = td_graph_clone(from->bodies[body], to);
    }
    for (size_t i = 0; i < original->nodes.count; i++) {
        const td_nodes *earlier = &original->nodes.items[i]->dependencies;
        for (size_t k = 0; k < earlier->count; k++)
            td_nodes_add(&clone->nodes.items[i]->dependencies, td_graph_find_clone(clone, earlier->items[k]));
    }
    return clone;
}

CUresult cuGraphClone(CUgraph *clone, CUgraph original)
{
    TD_ENTER();
    TD_VALID(clone != NULL && td_object_is(original, &td_graph_kind));
    *clone = td_graph_clone(original, NULL);
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeFindInClone(CUgraphNode *found, CUgraphNode original, CUgraph clone)
{
    TD_ENTER();
    TD_VALID(found != NULL && td_object_is(original, &td_node_kind) && td_object_is(clone, &td_graph_kind));
    *found = td_graph_find_clone(clone, original);
    return *found != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static bool remove_from(td_nodes *nodes, CUgraphNode node)
{
    size_t kept = 0, before = nodes->count;
    for (size_t i = 0; i < before; i++)
        if (nodes->items[i] != node)
            nodes->items[kept++] = nodes->items[i];
    nodes->count = kept;
    return kept < before;
}

CUresult cuGraphDestroyNode(CUgraphNode node)
{
    TD_ENTER();
    TD_VALID(td_object_is(node, &td_node_kind));
    CUgraph graph = (CUgraph)node->object.owner;
    remove_from(&graph->nodes, node);
    for (size_t i = 0; i < graph->nodes.count; i++)
        remove_from(&graph->nodes.items[i]->dependencies, node);
    td_object_destroy(node);
    return CUDA_SUCCESS;
}

static CUresult change_edges(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, size_t count, bool adds)
{
    TD_ENTER();
    TD_VALID(td_object_is(graph, &td_graph_kind) && (count == 0 || (from != NULL && to != NULL)));
    for (size_t i = 0; i < count; i++) {
        TD_VALID(td_nodes_contain(&graph->nodes, from[i]) && td_nodes_contain(&graph->nodes, to[i]));
        TD_VALID(adds ? !td_nodes_contain(&to[i]->dependencies, from[i]) : remove_from(&to[i]->dependencies, from[i]));
        if (adds)
            td_nodes_add(&to[i]->dependencies, from[i]);
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                   const CUgraphEdgeData *edges, size_t count)
{
    return edges == NULL ? change_edges(graph, from, to, count, true) : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGraphRemoveDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                      const CUgraphEdgeData *edges, size_t count)
{
    return edges == NULL ? change_edges(graph, from, to, count, false) : CUDA_ERROR_NOT_SUPPORTED;
}

/* Answers with `found`, and clears it. */
static CUresult give(td_nodes *found, CUgraphNode *nodes, CUgraphEdgeData *edges, size_t *count)
{
    for (size_t i = 0; nodes != NULL && i < *count; i++)
        nodes[i] = i < found->count ? found->items[i] : NULL;
    *count = nodes != NULL ? ob_min(*count, found->count) : found->count;
    if (nodes != NULL && edges != NULL)
        memset(edges, 0, *count * sizeof *edges);
    td_nodes_clear(found);
    return CUDA_SUCCESS;
}

static CUresult list_nodes(CUgraph graph, CUgraphNode *nodes, size_t *count, bool only_roots)
{
    TD_ENTER();
    TD_VALID(td_object_is(graph, &td_graph_kind) && count != NULL);
    td_nodes found = {0};
    for (size_t i = 0; i < graph->nodes.count; i++)
        if (!only_roots || graph->nodes.items[i]->dependencies.count == 0)
            td_nodes_add(&found, graph->nodes.items[i]);
    return give(&found, nodes, NULL, count);
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count)
{
    return list_nodes(graph, nodes, count, false);
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode *nodes, size_t *count)
{
    return list_nodes(graph, nodes, count, true);
}

/* The two ends of each edge that leaves `source` and reaches `target`; null stands for any node. */
static void find_edges(CUgraph graph, CUgraphNode source, CUgraphNode target, td_nodes *from, td_nodes *to)
{
    for (size_t i = 0; i < graph->nodes.count; i++) {
        CUgraphNode node = graph->nodes.items[i];
        for (size_t k = 0; k < node->dependencies.count && (target == NULL || target == node); k++)
            if (source == NULL || source == node->dependencies.items[k]) {
                td_nodes_add(from, node->dependencies.items[k]);
                td_nodes_add(to, node);
            }
    }
}

CUresult cuGraphGetEdges_v2(CUgraph graph, CUgraphNode *from, CUgraphNode *to, CUgraphEdgeData *edges, size_t *count)
{
    TD_ENTER();
    TD_VALID(td_object_is(graph, &td_graph_kind) && count != NULL && (from == NULL) == (to == NULL));
    td_nodes sources = {0}, targets = {0};
    find_edges(graph, NULL, NULL, &sources, &targets);
    give(&sources, from, NULL, &(size_t){*count});
    return give(&targets, to, edges, count);
}

static CUresult list_neighbours(CUgraphNode node, bool later, CUgraphNode *nodes, CUgraphEdgeData *edges, size_t *count)
{
    TD_ENTER();
    TD_VALID(td_object_is(node, &td_node_kind) && count != NULL);
    td_nodes ends[2] = {0};
    find_edges((CUgraph)node->object.owner, later ? node : NULL, later ? NULL : node, &ends[0], &ends[1]);
    td_nodes_clear(&ends[!later]);
    return give(&ends[later], nodes, edges, count);
}

CUresult cuGraphNodeGetDependencies_v2(CUgraphNode node, CUgraphNode *nodes, CUgraphEdgeData *edges, size_t *count)
{
    return list_neighbours(node, false, nodes, edges, count);
}

CUresult cuGraphNodeGetDependentNodes_v2(CUgraphNode node, CUgraphNode *nodes, CUgraphEdgeData *edges, size_t *count)
{
    return list_neighbours(node, true, nodes, edges, count);
}

CUresult cuGraphDebugDotPrint(CUgraph graph, const char *path, unsigned flags)
{
    (void)flags;
    TD_ENTER();
    TD_VALID(td_object_is(graph, &td_graph_kind) && path != NULL);
    FILE *file = fopen(path, "we");
    TD_REQUIRE(file != NULL, CUDA_ERROR_OPERATING_SYSTEM);
    fputs("digraph dot {\n", file);
    for (size_t i = 0; i < graph->nodes.count; i++)
        fprintf(file, "node_%zu;\n", i);
    fputs("}\n", file);
    return fclose(file) == 0 ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}
