/* unix://, and what the two ends of a connection share. */
#pragma once

#include "link/core/transport.h"
#include "link/unix/byte_ring.h"

extern const ob_transport ob_unix_transport;

/* Both arrays are indexed by whether the end that writes is the client. */
typedef struct ob_unix_memory {
    ob_byte_ring rings[2];
    atomic_uint has_reset[2]; /* it closed, but not in order, and may dial again */
} ob_unix_memory;
