/* Records of device memory. The caller holds the session's lock. */
#pragma once

#include "client/model/ranges.h"

/* Records memory from a pool or another process, to die with `owner` if that is not null. `*range` is null where the
 * driver's description leaves it for the driver to judge each use. */
CUresult ob_memory_note(const ob_memory_facts *facts, ob_node *owner, ob_range **range);

/* A call that waits lets another thread be given the address that it frees. So take the serial of the range that starts
 * there (zero for none) before the call, and find the range by it afterwards (null for none). */
uint64_t ob_memory_serial(CUdeviceptr base);
ob_range *ob_memory_with_serial(CUdeviceptr base, uint64_t serial);
void ob_memory_forget(CUdeviceptr base, uint64_t serial);

/* What the driver last called free on a device, and what has been allocated since. */
void ob_memory_note_free(CUdevice device, size_t free);
void ob_memory_note_taken(CUdevice device, size_t size);

/* Whether the device has room to load any module. Asks the server if what we know is old, or has run low. */
bool ob_memory_is_ample(ob_thread *thread, ob_context *context);
