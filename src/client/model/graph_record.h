/* The client's records of graphs, their nodes and executable graphs. The caller holds the client's lock.
 *
 * The driver's verdict on a change to a node depends on its *form*: sizes, functions and kinds of memory, but not
 * addresses or values. A change is posted when one of the same form has succeeded on that node. */
#pragma once

#include "client/model/graph_holds.h"
#include "client/session/records.h"

typedef struct ob_graph {
    ob_node node;   /* owns its nodes; owned by the node that embeds it, if one does */
    uint64_t form;  /* of all its nodes and edges, and of the graphs within it */
    bool is_blank;  /* it was made empty, and only a capture that has not ended can have changed it */
    ob_holds holds; /* an outermost graph's, for those within it too */
} ob_graph;

typedef struct ob_graph_vertex {
    ob_node node;
    uint64_t form;          /* zero until it is first set */
    uint64_t attributes;    /* counts changes to them, and to `pageable_ends` */
    unsigned pageable_ends; /* of a copy: 1 for its source, 2 for its target; zero until it is first set */
    ob_buffer arrays;       /* what a getter has handed out, or a conditional node's bodies */
} ob_graph_vertex;

typedef struct ob_graph_exec {
    ob_node node;
    uint64_t serial; /* never used twice, as the driver's own handle for a device launch may be */
    bool repeatable;
    uint64_t launched_in; /* the life of the context of its last launch */
    ob_holds holds;
} ob_graph_exec;

static inline ob_graph *ob_graph_find(CUgraph handle)
{
    return ob_record_find(OB_HANDLE_CUgraph, handle);
}

static inline ob_graph_vertex *ob_graph_find_vertex(CUgraphNode handle)
{
    return ob_record_find(OB_HANDLE_CUgraphNode, handle);
}

static inline ob_graph_exec *ob_graph_find_exec(CUgraphExec handle)
{
    return ob_record_find(OB_HANDLE_CUgraphExec, handle);
}

static inline ob_graph *ob_graph_of(const ob_graph_vertex *vertex)
{
    return (ob_graph *)vertex->node.owner;
}

/* Records for handles that the worker returned; null when out of memory. `embedder` may be null. */
ob_graph *ob_graph_record(CUgraph handle, ob_graph_vertex *embedder);
ob_graph_exec *ob_graph_record_exec(ob_handle handle, ob_node *context);
/* `nodes` may be null, or hold nulls. Fails if `graph` has been destroyed. */
CUresult ob_graph_record_vertices(CUgraph graph, const CUgraphNode *nodes, size_t count);

ob_holds *ob_graph_holds(ob_graph *graph);

/* Gives the graph a form that it never had. Does nothing for null. */
void ob_graph_note_change(ob_graph *graph);
void ob_graph_note_form(ob_graph_vertex *vertex, uint64_t form);

/* The graph's form, or zero while a capture may be changing it. */
uint64_t ob_graph_form(ob_graph *graph);
