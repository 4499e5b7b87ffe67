#include "client/model/graph_record.h"

#include <stdlib.h>

#include "client/model/capture.h"

static uint64_t last_serial;

static void release_graph(ob_node *node)
{
    ob_holds_clear(&((ob_graph *)node)->holds);
}

static const ob_record_hooks graph_hooks = {.free_members = release_graph};

static void release_vertex(ob_node *node)
{
    ob_buffer_free(&((ob_graph_vertex *)node)->arrays);
    ob_buffer_free(&((ob_graph_vertex *)node)->kernel);
}

static const ob_record_hooks vertex_hooks = {.free_members = release_vertex};

static void release_exec(ob_node *node)
{
    ob_holds_clear(&((ob_graph_exec *)node)->holds);
}

static const ob_record_hooks exec_hooks = {.free_members = release_exec};

ob_graph *ob_graph_record(CUgraph handle, ob_graph_vertex *embedder)
{
    ob_graph *graph =
        ob_record_ensure(OB_HANDLE_CUgraph, ob_handle_of(handle), sizeof *graph, (ob_node *)embedder, &graph_hooks);
    if (graph != NULL && graph->form == 0)
        graph->form = ob_hash(0, &graph->node.id, sizeof graph->node.id);
    return graph;
}

ob_graph_exec *ob_graph_record_exec(ob_handle handle, ob_node *context)
{
    ob_graph_exec *exec = ob_record_ensure(OB_HANDLE_CUgraphExec, handle, sizeof *exec, context, &exec_hooks);
    if (exec != NULL)
        exec->serial = ++last_serial;
    return exec;
}

CUresult ob_graph_record_vertices(CUgraph graph, const CUgraphNode *nodes, size_t count)
{
    ob_graph *owner = ob_graph_find(graph);
    if (owner == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; nodes != NULL && i < count; i++)
        if (nodes[i] != NULL && ob_record_ensure(OB_HANDLE_CUgraphNode, ob_handle_of(nodes[i]), sizeof(ob_graph_vertex),
                                                 &owner->node, &vertex_hooks) == NULL)
            return CUDA_ERROR_OUT_OF_MEMORY;
    return CUDA_SUCCESS;
}

static ob_graph *enclosing(const ob_graph *graph)
{
    return graph->node.owner != NULL ? ob_graph_of((ob_graph_vertex *)graph->node.owner) : NULL;
}

static ob_graph *outermost(ob_graph *graph)
{
    while (graph != NULL && enclosing(graph) != NULL)
        graph = enclosing(graph);
    return graph;
}

ob_holds *ob_graph_holds(ob_graph *graph)
{
    return &outermost(graph)->holds;
}

static void flip_form(ob_graph *graph, uint64_t bits)
{
    for (; graph != NULL; graph = enclosing(graph)) {
        graph->form ^= bits;
        graph->is_blank = false;
    }
}

void ob_graph_note_plain_change(ob_graph *graph, uint64_t life)
{
    last_serial++;
    flip_form(graph, ob_hash(1, &last_serial, sizeof last_serial));
    for (; graph != NULL; graph = enclosing(graph)) {
        graph->is_plain &= life != 0 && (graph->life == 0 || graph->life == life) && enclosing(graph) == NULL;
        graph->life = life;
        life = 0; /* what is within a graph is not followed */
    }
}

void ob_graph_note_change(ob_graph *graph)
{
    ob_graph_note_plain_change(graph, 0);
}

/* A node that goes back to an earlier form takes its graph back with it. */
void ob_graph_note_form(ob_graph_vertex *vertex, uint64_t form)
{
    uint64_t id = vertex->node.id;
    flip_form(ob_graph_of(vertex), ob_hash(id, &vertex->form, sizeof form) ^ ob_hash(id, &form, sizeof form));
    vertex->form = form;
}

uint64_t ob_graph_form(ob_graph *graph)
{
    for (const ob_capture *capture = ob_active_captures; capture != NULL; capture = capture->next)
        if (outermost(ob_graph_find(capture->graph)) == outermost(graph))
            return 0;
    return graph->form;
}

bool ob_graph_is_plain(ob_graph *graph, uint64_t life)
{
    return graph->is_plain && (life == 0 || graph->life == 0 || graph->life == life) && enclosing(graph) == NULL &&
           ob_graph_form(graph) != 0;
}
