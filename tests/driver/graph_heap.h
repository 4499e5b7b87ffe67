/* Graph memory, in the driver that packs: its addresses come from one range in steps, and only a launch allocates it.
 */
#pragma once

#include "allocation.h"
#include "stream.h"

/* Gives an allocation node, which has been added to its graph, its address and its work. */
CUresult td_graph_heap_allocate(CUgraphNode node, td_device *device);

/* Makes the work of a free. False for an address that is not graph memory. */
bool td_graph_heap_prepare_free(td_work *work, CUdeviceptr address);

/* `graph` holds the steps of `source`, or none. */
void td_graph_heap_share(CUgraph graph, CUgraph source);

/* As td_allocation_at, but in the range it finds only what a launch has allocated and nothing has freed. */
td_allocation *td_live_allocation_at(CUdeviceptr address);
