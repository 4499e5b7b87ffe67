/* Moving graph memory. A graph's nodes get their addresses back as it is built. An allocation is **live** if a launch
 * made it and nothing has freed it since; it may outlast its graph. */
#pragma once

#include "server/move/graph_plan.h"

void ob_graph_allocations_start(void);

/* Adds the range of graph memory, if the driver has made that. Does not call the driver. */
ob_status ob_graph_allocations_add_range(ob_buffer *regions, ob_error *error);

/* While no command runs: which allocations are live, before the graphs, and what they hold, after them. */
ob_status ob_graph_allocations_send(ob_error *error);
ob_status ob_graph_allocations_send_bytes(ob_error *error);

void ob_graph_allocations_take(ob_reader *record);
void ob_graph_allocations_take_bytes(ob_reader *record);
void ob_graph_allocations_end_arrival(void);

/* Brings back the live allocations of a graph that has just been built from that plan. */
void ob_graph_allocations_revive(CUgraph graph, const ob_plan *sent);

/* Brings back a live one that no graph so far has made. */
void ob_graph_allocations_revive_orphan(uint64_t address);
