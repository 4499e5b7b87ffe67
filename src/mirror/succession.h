/* Lets another process take the place of the device's party, while neither party changes anything. */
#pragma once

#include "mirror/page_set.h"
#include "mirror/replica.h"

/* How far it has come in the exchange. */
typedef struct ob_replica_position {
    uint64_t sent, applied, acknowledged, bytes_to_acknowledge;
} ob_replica_position;

/* False while an update is partly received. */
bool ob_replica_locate(ob_replica *replica, ob_replica_position *position);
void ob_replica_resume(ob_replica *replica, ob_replica_position position);

/* What a party knows of one range besides its bytes. It lasts until a range is added or removed. */
typedef struct ob_range_memory {
    uint8_t *twin;        /* from the range's first byte on */
    ob_page_set *watched; /* null unless it is paged */
} ob_range_memory;

/* With `is_paged`, it first becomes so. False if there is no such range, or no memory. */
bool ob_replica_expose(ob_replica *replica, uint32_t id, bool is_paged, ob_range_memory *memory);
