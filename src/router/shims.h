/* One private copy of the client's libcuda.so.1 for each server. Server N has window N, so its handles and addresses
 * tell their owner. docs/internals/architecture.md has the design. */
#pragma once

#include <stdatomic.h>

#include "client/process/seat.h"
#include "generated/router_calls.h"
#include "job/servers.h"

enum { OB_NO_SERVER = -1 };

/* Fixed once loaded. */
extern int ob_server_count;
extern ob_shim ob_shims[OB_MAX_SERVERS];
extern const ob_seat *ob_seats[OB_MAX_SERVERS];
extern ob_address_text ob_server_names[OB_MAX_SERVERS];

extern _Atomic bool ob_router_ready;

/* Loads the copies if that is still to do. A failure has been logged. */
bool ob_router_load(void);

/* Whether cuInit has succeeded. Until then, calls return `ob_router_refusal()`. */
static inline bool ob_router_is_ready(void)
{
    return atomic_load_explicit(&ob_router_ready, memory_order_acquire);
}

CUresult ob_router_refusal(void);

/* Each says once, for each `what`, that it is not supported: at all, or with arguments from two servers. */
CUresult ob_router_refuse(const char *what);
CUresult ob_router_refuse_mix(const char *what);

static inline int ob_server_at(uint64_t address)
{
    uint64_t number = (address - OB_FIRST_WINDOW) / OB_WINDOW_SIZE;
    return number < (uint64_t)ob_server_count ? (int)number : OB_NO_SERVER;
}

static inline int ob_server_of(const void *handle)
{
    return ob_server_at(ob_handle_of(handle));
}

/* Each server numbers its contexts, streams, captures and buffers from one. Zero stays zero. */
static inline uint64_t ob_joined_id(int server, uint64_t id)
{
    return id != 0 ? id + ((uint64_t)server << 56) : 0;
}
