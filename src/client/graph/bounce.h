/* A graph's copy of pageable memory goes through a *bounce*: pinned memory that a host call fills or empties at each
 * launch. The caller holds the lock, and these may pause. */
#pragma once

#include "client/model/graph_holds.h"

/* Adds a new hold to `holds`. */
CUresult ob_holds_add_bounce(ob_thread *thread, ob_holds *holds, const ob_box *box, bool fetches,
                             const ob_hold **added);

/* Call before any node is disabled. Until then a bounce's mark is ignored, since two launches at once would share it.
 */
void ob_holds_heed_marks(void);

/* Frees what finished launches kept, and bounces that nothing holds any more. */
void ob_holds_sweep(ob_thread *thread);
