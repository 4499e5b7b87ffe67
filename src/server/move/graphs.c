#include "server/move/graphs.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/table.h"
#include "server/core/handles.h"
#include "server/core/outbox.h"
#include "server/handover/contexts.h"
#include "server/handover/obstacle.h"
#include "server/handover/outlet.h"
#include "server/move/graph_plan.h"
#include "server/move/user_objects.h"
#include "server/quota/quota.h"

#define UNPAIRED "an executable graph whose nodes cannot be told apart after an update"

typedef struct exec {
    ob_plan *plan; /* what a launch does now; null if there is an obstacle */
    const char *obstacle;
    ob_handle source; /* the graph by whose nodes the program may change it */
    uint64_t flags;
    bool has_disabled;
} exec;

static ob_driver_functions inner;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table execs;     /* by the driver's handle */
static ob_table originals; /* of clones: their names, by the clone's handle */

/* ---- Following executable graphs ---- */

static void forget(CUgraphExec real)
{
    exec *gone = ob_table_get(&execs, ob_handle_of(real));
    if (gone == NULL)
        return;
    ob_table_remove(&execs, ob_handle_of(real));
    ob_plan_free(gone->plan);
    free(gone);
}

static CUresult note_exec(CUresult result, const CUgraphExec *real, CUgraph graph, uint64_t flags)
{
    if (result != CUDA_SUCCESS)
        return result;
    ob_user_objects_note_copy(*real, graph);
    exec *added = malloc(sizeof *added);
    if (added != NULL) {
        *added = (exec){.source = ob_handles_name_of(OB_HANDLE_CUgraph, graph),
                        .flags = flags & ~(uint64_t)CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD};
        added->obstacle = flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH ? "a graph for kernels to launch"
                                                                            : ob_plan_read(graph, &added->plan);
    }
    pthread_mutex_lock(&lock);
    forget(*real); /* one that ended with its context */
    if (added == NULL || !ob_table_put(&execs, ob_handle_of(*real), added))
        ob_move_forbid("the server ran out of memory");
    pthread_mutex_unlock(&lock);
    return result;
}

static CUresult instantiate(CUgraphExec *real, CUgraph graph, CUgraphNode *culprit, char *log, size_t size)
{
    return note_exec(inner.cuGraphInstantiate_v2(real, graph, culprit, log, size), real, graph, 0);
}

static CUresult instantiate_with_flags(CUgraphExec *real, CUgraph graph, unsigned long long flags)
{
    return note_exec(inner.cuGraphInstantiateWithFlags(real, graph, flags), real, graph, flags);
}

static CUresult instantiate_with_params(CUgraphExec *real, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *params)
{
    return note_exec(inner.cuGraphInstantiateWithParams(real, graph, params), real, graph, params->flags);
}

static CUresult destroy_exec(CUgraphExec real)
{
    pthread_mutex_lock(&lock);
    forget(real);
    pthread_mutex_unlock(&lock);
    ob_user_objects_note_end(real);
    return inner.cuGraphExecDestroy(real);
}

static const char *replace_plan(const exec *changed, ob_plan **plan, CUgraph graph)
{
    ob_plan *update;
    const char *obstacle = ob_plan_read(graph, &update);
    return obstacle != NULL || ob_plan_update(plan, update) || !changed->has_disabled ? obstacle : UNPAIRED;
}

/* Without `params` it enables or disables the node; without a node, `params` has a graph for the whole. */
static const char *apply(exec *changed, CUgraphNode real, const CUgraphNodeParams *params, bool is_enabled)
{
    if (real == NULL && params != NULL)
        return replace_plan(changed, &changed->plan, params->graph.graph);
    ob_plan_node *node = ob_plan_find(changed->plan, real);
    if (node == NULL || (params != NULL && params->type != node->settings.type))
        return UNPAIRED;
    if (params != NULL)
        return node->child != NULL ? replace_plan(changed, &node->child, params->graph.graph)
                                   : ob_plan_set_node(node, params);
    changed->has_disabled |= node->is_disabled = !is_enabled;
    return NULL;
}

static CUresult note_change(CUresult result, CUgraphExec real, CUgraphNode node, const CUgraphNodeParams *params,
                            bool is_enabled)
{
    bool takes_graph = result == CUDA_SUCCESS && params != NULL && params->type == CU_GRAPH_NODE_TYPE_GRAPH;
    if (takes_graph && node == NULL)
        ob_user_objects_note_update(real, params->graph.graph);
    else if (takes_graph)
        ob_user_objects_note_embedded(params->graph.graph);
    pthread_mutex_lock(&lock);
    exec *changed = result == CUDA_SUCCESS ? ob_table_get(&execs, ob_handle_of(real)) : NULL;
    if (changed != NULL && changed->obstacle == NULL)
        changed->obstacle = apply(changed, node, params, is_enabled);
    pthread_mutex_unlock(&lock);
    return result;
}

static CUresult set_node(CUgraphExec real, CUgraphNode node, CUgraphNodeParams *params)
{
    return note_change(inner.cuGraphExecNodeSetParams(real, node, params), real, node, params, true);
}

static CUresult set_kernel(CUgraphExec real, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *kernel)
{
    CUgraphNodeParams params = {.type = CU_GRAPH_NODE_TYPE_KERNEL};
    memcpy(&params.kernel, kernel, sizeof *kernel);
    return note_change(inner.cuGraphExecKernelNodeSetParams_v2(real, node, kernel), real, node, &params, true);
}

static CUresult set_copy(CUgraphExec real, CUgraphNode node, const CUDA_MEMCPY3D *copy, CUcontext context)
{
    CUgraphNodeParams params = {.type = CU_GRAPH_NODE_TYPE_MEMCPY, .memcpy.copyParams = *copy};
    return note_change(inner.cuGraphExecMemcpyNodeSetParams(real, node, copy, context), real, node, &params, true);
}

static CUresult set_fill(CUgraphExec real, CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS *fill, CUcontext context)
{
    CUgraphNodeParams params = {.type = CU_GRAPH_NODE_TYPE_MEMSET};
    memcpy(&params.memset, fill, sizeof *fill);
    return note_change(inner.cuGraphExecMemsetNodeSetParams(real, node, fill, context), real, node, &params, true);
}

static CUresult set_child(CUgraphExec real, CUgraphNode node, CUgraph child)
{
    CUgraphNodeParams params = {.type = CU_GRAPH_NODE_TYPE_GRAPH, .graph.graph = child};
    return note_change(inner.cuGraphExecChildGraphNodeSetParams(real, node, child), real, node, &params, true);
}

static CUresult update(CUgraphExec real, CUgraph graph, CUgraphExecUpdateResultInfo *info)
{
    CUgraphNodeParams params = {.type = CU_GRAPH_NODE_TYPE_GRAPH, .graph.graph = graph};
    return note_change(inner.cuGraphExecUpdate_v2(real, graph, info), real, NULL, &params, true);
}

static CUresult set_enabled(CUgraphExec real, CUgraphNode node, unsigned is_enabled)
{
    return note_change(inner.cuGraphNodeSetEnabled(real, node, is_enabled), real, node, NULL, is_enabled != 0);
}

/* ---- What the driver cannot describe of a graph ---- */

static CUresult add_node(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *edges,
                         size_t count, CUgraphNodeParams *params)
{
    CUresult result = inner.cuGraphAddNode_v2(node, graph, after, edges, count, params);
    if (result == CUDA_SUCCESS && params->type == CU_GRAPH_NODE_TYPE_GRAPH)
        ob_user_objects_note_embedded(params->graph.graph);
    return result;
}

static CUresult set_graph_node(CUgraphNode node, CUgraphNodeParams *params)
{
    CUresult result = inner.cuGraphNodeSetParams(node, params);
    if (result == CUDA_SUCCESS && params->type == CU_GRAPH_NODE_TYPE_GRAPH)
        ob_user_objects_note_embedded(params->graph.graph);
    return result;
}

static CUresult clone_graph(CUgraph *clone, CUgraph original)
{
    CUresult result = inner.cuGraphClone(clone, original);
    if (result == CUDA_SUCCESS)
        ob_user_objects_note_copy(*clone, original);
    void *name = ob_pointer_to(ob_handles_name_of(OB_HANDLE_CUgraph, original));
    pthread_mutex_lock(&lock);
    if (result == CUDA_SUCCESS && !ob_table_put(&originals, ob_handle_of(*clone), name))
        ob_move_forbid("the server ran out of memory");
    pthread_mutex_unlock(&lock);
    return result;
}

static CUresult destroy_graph(CUgraph graph)
{
    pthread_mutex_lock(&lock);
    if (graph != NULL)
        ob_table_remove(&originals, ob_handle_of(graph));
    pthread_mutex_unlock(&lock);
    ob_user_objects_note_end(graph);
    return inner.cuGraphDestroy(graph);
}

void ob_graphs_start(void)
{
    inner = ob_driver;
    ob_driver.cuGraphInstantiate_v2 = instantiate;
    ob_driver.cuGraphInstantiateWithFlags = instantiate_with_flags;
    ob_driver.cuGraphInstantiateWithParams = instantiate_with_params;
    ob_driver.cuGraphExecDestroy = destroy_exec;
    ob_driver.cuGraphExecNodeSetParams = set_node;
    ob_driver.cuGraphExecKernelNodeSetParams_v2 = set_kernel;
    ob_driver.cuGraphExecMemcpyNodeSetParams = set_copy;
    ob_driver.cuGraphExecMemsetNodeSetParams = set_fill;
    ob_driver.cuGraphExecChildGraphNodeSetParams = set_child;
    ob_driver.cuGraphExecUpdate_v2 = update;
    ob_driver.cuGraphNodeSetEnabled = set_enabled;
    ob_driver.cuGraphAddNode_v2 = add_node;
    ob_driver.cuGraphNodeSetParams = set_graph_node;
    ob_driver.cuGraphClone = clone_graph;
    ob_driver.cuGraphDestroy = destroy_graph;
}

/* ---- Leaving ---- */

static ob_status explain(const char *obstacle, ob_error *error)
{
    return obstacle != NULL ? ob_error_set(error, OB_INVALID, "it has %s", obstacle) : OB_OK;
}

/* The driver does not say in which context a copy or a memset runs. */
ob_status ob_graphs_check(ob_error *error)
{
    const char *obstacle = NULL;
    if (ob_handles_count(OB_HANDLE_CUgraph) + ob_handles_count(OB_HANDLE_CUgraphExec) > 0 &&
        ob_quota_list_contexts(NULL, 0) > 1)
        obstacle = "both graphs and several contexts";
    pthread_mutex_lock(&lock);
    for (size_t i = 0; obstacle == NULL && i < execs.capacity; i++)
        if (execs.slots[i].key != 0 && ob_handles_knows(OB_HANDLE_CUgraphExec, ob_pointer_to(execs.slots[i].key)))
            obstacle = ((const exec *)execs.slots[i].value)->obstacle;
    for (size_t i = 0; obstacle == NULL && i < originals.capacity; i++)
        if (originals.slots[i].key != 0 && ob_handles_knows(OB_HANDLE_CUgraph, ob_pointer_to(originals.slots[i].key)) &&
            ob_handles_is_live(ob_handle_of(originals.slots[i].value)))
            obstacle = "both a graph and its clone";
    pthread_mutex_unlock(&lock);
    return explain(obstacle, error);
}

static ob_status send_graph(const ob_handle_facts *graph, ob_handle context, ob_error *error)
{
    ob_plan *plan;
    ob_status status = explain(ob_plan_read(graph->real, &plan), error);
    if (status != OB_OK)
        return status;
    ob_draft draft = {0};
    ob_draft_word(&draft, context);
    ob_plan_write(plan, &draft);
    ob_plan_free(plan);
    return ob_outlet_send(OB_RECORD_GRAPH, &draft, error);
}

static ob_status check_source(const exec *sent, CUgraph source, bool *has_changed, ob_error *error)
{
    ob_plan *plan;
    const char *obstacle = ob_plan_read(source, &plan);
    if (obstacle == NULL && !(ob_plan_is_alike(plan, sent->plan) && ob_plan_has_same_nodes(plan, sent->plan)))
        obstacle = "a graph that no longer has the shape of the executable graph that was made from it";
    *has_changed = obstacle == NULL && !ob_plan_does_the_same(plan, sent->plan);
    ob_plan_free(plan);
    return explain(obstacle, error);
}

static ob_status send_exec(const ob_handle_facts *handle, ob_error *error)
{
    const exec *sent = ob_table_get(&execs, ob_handle_of(handle->real));
    if (sent == NULL || sent->obstacle != NULL)
        return explain(sent != NULL ? sent->obstacle : "an executable graph that the server has lost track of", error);
    void *source = NULL;
    ob_handles_import(OB_HANDLE_CUgraph, sent->source, &source);
    bool has_changed = false;
    ob_status status = source != NULL ? check_source(sent, source, &has_changed, error) : OB_OK;
    if (status != OB_OK)
        return status;
    ob_draft draft = {0};
    ob_draft_word(&draft, handle->owner);
    ob_draft_word(&draft, handle->name);
    ob_draft_word(&draft, source != NULL ? sent->source : 0);
    ob_draft_word(&draft, sent->flags);
    ob_draft_word(&draft, has_changed);
    ob_plan_write(sent->plan, &draft);
    return ob_outlet_send(OB_RECORD_EXEC, &draft, error);
}

ob_status ob_graphs_send(ob_error *error)
{
    ob_handle context = ob_contexts_enter_any();
    ob_handle_list all;
    ob_status status = ob_handles_list(&all) ? OB_OK : ob_error_no_memory(error);
    for (size_t i = 0; status == OB_OK && i < all.count; i++)
        if (all.each[i].kind == OB_HANDLE_CUgraph && all.each[i].owner == 0)
            status = send_graph(&all.each[i], context, error);
    for (size_t i = 0; status == OB_OK && i < all.count; i++)
        if (all.each[i].kind == OB_HANDLE_CUgraphExec)
            status = send_exec(&all.each[i], error);
    free(all.each);
    return status;
}

/* ---- Arriving ---- */

static void confirm_likeness(const ob_plan *built, const ob_plan *sent)
{
    if (built == NULL || !ob_plan_is_alike(built, sent))
        ob_outbox_give_up("its driver builds a graph of another shape");
}

// NOLINTBEGIN(misc-no-recursion): graphs nest, as deep as a plan may
static void give_names(const ob_plan *built, const ob_plan *sent, ob_handle owner)
{
    if (sent->name != 0)
        ob_arrival_must(ob_handles_adopt(OB_HANDLE_CUgraph, sent->name, built->real, owner), "a graph");
    owner = sent->name != 0 ? sent->name : owner;
    for (size_t i = 0; i < sent->count; i++) {
        const ob_plan_node *node = &sent->nodes[i];
        if (node->name != 0)
            ob_arrival_must(ob_handles_adopt(OB_HANDLE_CUgraphNode, node->name, built->nodes[i].real, owner),
                            "a graph");
        if (node->child != NULL)
            give_names(built->nodes[i].child, node->child, node->name != 0 ? node->name : owner);
    }
}

static void disable_nodes(CUgraphExec real, const ob_plan *built, const ob_plan *sent)
{
    for (size_t i = 0; i < sent->count; i++) {
        if (sent->nodes[i].is_disabled)
            ob_arrival_must(ob_driver.cuGraphNodeSetEnabled(real, built->nodes[i].real, false), "a disabled node");
        if (sent->nodes[i].child != NULL)
            disable_nodes(real, built->nodes[i].child, sent->nodes[i].child);
    }
}
// NOLINTEND(misc-no-recursion)

static CUcontext enter(ob_handle context)
{
    ob_arrival_must(ob_move_enter(context), "a graph");
    return ob_arrival_import(OB_HANDLE_CUcontext, context);
}

void ob_graphs_take_graph(ob_reader *record)
{
    CUcontext context = enter(ob_get_word(record));
    ob_plan *sent = ob_plan_parse(record), *built;
    ob_plan_read(ob_plan_build(sent, context), &built);
    confirm_likeness(built, sent);
    give_names(built, sent, 0);
    ob_plan_free(built);
    ob_plan_free(sent);
}

/* It is made from its source, if that lives, so that the source's nodes go on standing for its own. */
void ob_graphs_take_exec(ob_reader *record)
{
    ob_handle owner = ob_get_word(record), name = ob_get_word(record);
    CUcontext context = enter(owner);
    if (!ob_handles_is_name(name))
        ob_arrival_refuse();
    CUgraph source = ob_arrival_import(OB_HANDLE_CUgraph, ob_get_word(record));
    uint64_t flags = ob_get_word(record);
    bool has_changed = ob_get_word(record) != 0;
    ob_plan *sent = ob_plan_parse(record);
    CUgraph current = source == NULL ? ob_plan_build(sent, context) : NULL;
    CUgraphExec real;
    CUgraph first = source != NULL ? source : current;
    ob_user_objects_lend(name, first, true);
    ob_arrival_must(ob_driver.cuGraphInstantiateWithFlags(&real, first, flags), "an executable graph");
    ob_user_objects_lend(name, first, false);
    const exec *made = ob_table_get(&execs, ob_handle_of(real));
    confirm_likeness(made != NULL ? made->plan : NULL, sent);
    if (source != NULL && has_changed) {
        current = ob_plan_build(sent, context);
        ob_user_objects_lend(name, current, true);
        ob_arrival_must(ob_driver.cuGraphExecUpdate_v2(real, current, &(CUgraphExecUpdateResultInfo){0}),
                        "the changes to an executable graph");
        confirm_likeness(made->plan, sent);
    }
    disable_nodes(real, made->plan, sent);
    if (current != NULL)
        ob_driver.cuGraphDestroy(current);
    ob_arrival_must(ob_handles_adopt(OB_HANDLE_CUgraphExec, name, real, owner), "an executable graph");
    ob_plan_free(sent);
}
