/* Pinned memory for copies in flight, and for the words that streams write to show their progress. */
#pragma once

#include <stdatomic.h>

#include "generated/calls.h"

typedef struct ob_lease {
    struct ob_slab *slab;
    _Atomic uint32_t *word; /* zero until the stream says that it is done with the bytes */
    uint8_t *bytes;
} ob_lease;

/* From memory of the running call's context. May wait for earlier leases to end. */
CUresult ob_staging_lease(size_t size, ob_lease *lease);

/* Never calls the driver. */
void ob_staging_end_lease(const ob_lease *lease);

/* Keeps the memory of a lease, even if that ends, for a thread that has yet to write there. Neither calls the driver.
 */
void ob_staging_keep(const ob_lease *lease);
void ob_staging_let_go(const ob_lease *lease);

/* Memory for an upload that is still arriving, or null if too much is in use. Never waits or calls the driver, so it
 * is not pinned yet. */
void *ob_staging_land(ob_handle context, size_t size);

/* The lease that holds what `ob_staging_land` gave. */
ob_lease ob_staging_landed(void *bytes);

/* Pins such memory for the running call's context, unless it is already. False if it cannot be. */
bool ob_staging_pin(const ob_lease *lease);

/* Forgets the memory of a context, which the driver frees with it. Its leases have ended; this waits until
 * none is kept. */
void ob_staging_forget(ob_handle context);
