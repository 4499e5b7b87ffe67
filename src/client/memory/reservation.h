/* Reserved addresses. The driver reserves one large *span* for each session, and the client shares that out by itself.
 * Only what does not fit is a reservation of the driver's own. The caller holds the client's lock. */
#pragma once

#include "client/model/context.h"

typedef struct ob_reservation {
    CUdeviceptr base;
    size_t size;
} ob_reservation;

/* The one that holds `address`, or null. Good until the next pause. */
const ob_reservation *ob_reservation_at(CUdeviceptr address);

/* Whether all of these addresses are reserved. A mapping may lie across reservations that touch. */
bool ob_reservation_holds(CUdeviceptr address, size_t size);

/* `address`, unless the driver would take for reserved what is not. Then one that it refuses in its own way. */
CUdeviceptr ob_reservation_address_for_driver(const ob_thread *thread, CUdeviceptr address, size_t size);

/* Whether neither a capture nor a fault gives the driver a reason to refuse a virtual memory call. */
bool ob_virtual_memory_is_calm(const ob_thread *thread);
