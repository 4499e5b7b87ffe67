/* Records of device memory. The caller holds the client's lock. */
#pragma once

#include "client/model/ranges.h"

/* Records memory from a pool or another process, to die with `owner` if that is not null. `*range` is null where the
 * driver's description leaves it for the driver to judge each use. */
CUresult ob_memory_note(ob_thread *thread, const ob_memory_facts *facts, ob_node *owner, ob_range **range);
