/* Name lookup with a deadline, which `getaddrinfo` lacks. */
#pragma once

#include <netdb.h>

#include "link/core/address.h"

/* The caller frees `*found` with `freeaddrinfo`. */
ob_status ob_resolve(const ob_address *address, int64_t deadline, struct addrinfo **found, ob_error *error);
