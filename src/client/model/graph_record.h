/* The client's records of graphs, their nodes and executable graphs. The caller holds the client's lock.
 *
 * The driver's verdict on a node depends on its *form*: sizes, functions and kinds of memory, but not addresses or
 * values. Its *family* leaves out the sizes and functions too, where the client has checked them. A node is added
 * without a wait once one of its family has been, and changed without one if it keeps its form or has had the new one.
 *
 * A graph is *plain* if it is known to have no cycle, and only kernels, copies, memsets, host functions, empty nodes
 * and plain graphs, all in one context. Nothing but a lack of memory stops such a graph from running. */
#pragma once

#include "client/model/graph_holds.h"
#include "client/session/records.h"

typedef struct ob_graph {
    ob_node node;  /* owns its nodes; owned by the node that embeds it, if one does */
    uint64_t form; /* of all its nodes and edges, and of the graphs within it */
    bool is_blank; /* it was made empty, and only a capture that has not ended can have changed it */
    bool is_plain;
    uint64_t life;       /* if so, that of its context; zero while it has no node */
    size_t nodes, roots; /* if so, how many it has */
    ob_holds holds;      /* an outermost graph's, for those within it too */
} ob_graph;

typedef struct ob_graph_vertex {
    ob_node node;
    bool has_type;
    CUgraphNodeType type;
    uint64_t listed_in;     /* the last list of dependencies that named it */
    uint64_t form;          /* zero until it is first set */
    uint64_t attributes;    /* counts changes to them, and to `pageable_ends` */
    unsigned pageable_ends; /* of a copy: 1 for its source, 2 for its target; zero until it is first set */
    ob_buffer kernel;       /* if not empty, what obGraphGet would give: the node, then its payload */
    ob_buffer arrays;       /* what a getter has handed out, or a conditional node's bodies */
} ob_graph_vertex;

typedef struct ob_graph_exec {
    ob_node node;
    uint64_t serial; /* never used twice, as the driver's own handle for a device launch may be */
    cuuint64_t flags;
    bool repeatable;
    uint64_t launched_in; /* the life of a context in which a launch is known to succeed */
    ob_handle source;     /* the graph that it was made from, if that was plain, */
    uint64_t source_form; /* and its form then */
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

/* Gives the graph a form that it never had, and makes it no longer plain. Does nothing for null. */
void ob_graph_note_change(ob_graph *graph);
/* The same for a change that leaves a plain graph plain, if the context with this `life` is its own. */
void ob_graph_note_plain_change(ob_graph *graph, uint64_t life);
void ob_graph_note_form(ob_graph_vertex *vertex, uint64_t form);

/* The graph's form, or zero while a capture may be changing it. */
uint64_t ob_graph_form(ob_graph *graph);

/* Whether it is plain, and no capture may be changing it. `life` is that of its context, or zero for any. */
bool ob_graph_is_plain(ob_graph *graph, uint64_t life);
