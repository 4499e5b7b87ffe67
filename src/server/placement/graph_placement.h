/* Getting the driver to put graph memory at given addresses, as placement.h does for the rest. */
#pragma once

#include "server/placement/layout.h"

/* The driver's ranges of addresses are whole steps, and so is what a graph takes from the range of graph memory. */
#define OB_RANGE_STEP (UINT64_C(32) << 20)

/* Has the driver make its range, where Linux lets it. False if that is not at the region's address. */
bool ob_place_graph_range(const ob_region *range);

/* Adds an allocation node whose memory is at `wanted->dptr`. Every node before it must be there, with its edges. */
CUgraphNode ob_place_graph_allocation(CUgraph graph, const CUgraphNode *after, size_t count,
                                      const CUDA_MEM_ALLOC_NODE_PARAMS_v2 *wanted);

/* Whether a graph has taken the step that holds this address. */
bool ob_graph_placement_is_taken(uint64_t address);

/* What an allocation on the range's device asks for. */
CUDA_MEM_ALLOC_NODE_PARAMS_v2 ob_graph_placement_describe(uint64_t address, size_t size);

void ob_graph_placement_end(void);
