/* What this worker has exported, for the other workers of its key to fetch. Clients hold only tokens, so they can
 * neither guess another's handle nor hand the driver bytes or descriptors of their own making. */
#pragma once

#include "generated/calls.h"

typedef enum ob_offer_kind {
    OB_OFFER_MEMORY = 1,
    OB_OFFER_EVENT,
    OB_OFFER_POOL_POINTER,
    OB_OFFER_POOL, /* these two are descriptors */
    OB_OFFER_ALLOCATION,
    OB_OFFER_FABRIC_POOL,
    OB_OFFER_FABRIC_ALLOCATION,
} ob_offer_kind;

/* Replaces the CU_IPC_HANDLE_SIZE bytes of the driver's `handle` with a token, the same one for the same bytes.
 * `subject` is the address of the memory or the name of the event; the offer may be dropped once that has gone. With
 * zero it stays. */
CUresult ob_offer_handle(ob_offer_kind kind, void *handle, uint64_t subject);

/* The reverse, in any worker of the same key. */
CUresult ob_offer_redeem_handle(ob_offer_kind kind, void *handle);

/* The same for what the driver exported as `type`. A descriptor is kept open until the client withdraws the offer. */
CUresult ob_offer_shareable(ob_offer_kind kind, CUmemAllocationHandleType type, ob_shareable *shareable);

/* `*os_handle` is what the driver's import calls take; hand it to `ob_offer_close_shareable` afterwards. */
CUresult ob_offer_redeem_shareable(ob_offer_kind kind, CUmemAllocationHandleType type, ob_shareable *shareable,
                                   void **os_handle);
void ob_offer_close_shareable(CUmemAllocationHandleType type, void *os_handle);
