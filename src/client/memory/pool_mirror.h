/* Memory from a pool on the host that processes can share. No stand-in will do for it, so the program gets the pool's
 * own address, with a mirror. The caller holds the client's lock. */
#pragma once

#include "client/model/ranges.h"
#include "client/model/stream.h"

CUresult ob_pool_mirror_open(ob_thread *thread, const ob_memory_facts *facts, CUmemoryPool pool);

static inline bool ob_pool_is_mirrored(const ob_range *range)
{
    return range->in_pool == range->base;
}

/* Frees it in `stream`, which is not being captured. */
CUresult ob_pool_mirror_free(ob_thread *thread, const ob_range *range, ob_stream *stream);
