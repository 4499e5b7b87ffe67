/* Graphs' allocations of host and managed memory. The program gets a stand-in for each, which lasts as long as its
 * context. The caller holds the client's lock. */
#pragma once

#include "client/session/thread.h"

bool ob_pool_is_for_host(const CUmemPoolProps *properties);

/* Replaces the driver's address in `node`. May pause. */
CUresult ob_pool_stand_in_for_node(ob_thread *thread, CUDA_MEM_ALLOC_NODE_PARAMS_v2 *node);

/* Any other address stays as it is. */
CUdeviceptr ob_pool_address_for_driver(CUdeviceptr address);
CUdeviceptr ob_pool_address_for_program(CUdeviceptr address);
