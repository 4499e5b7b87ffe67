/* Records of device memory. The caller holds the session's lock. */
#pragma once

#include "client/ranges.h"

/* Records memory from a pool or another process, to die with `owner` if that is not null. `*range` is null where the
 * driver's description leaves it for the driver to judge each use. */
CUresult ob_memory_note(const ob_memory_facts *facts, ob_node *owner, ob_range **range);

/* A call that waits lets another thread be given the address that it frees. So take the serial of the range that starts
 * there (zero for none) before the call, and find the range by it afterwards (null for none). */
uint64_t ob_memory_serial(CUdeviceptr base);
ob_range *ob_memory_with_serial(CUdeviceptr base, uint64_t serial);
void ob_memory_forget(CUdeviceptr base, uint64_t serial);
