/* Finding the one server that a call is for. Each argument narrows the choice; then the route is opened, the call is
 * made if that succeeded, and the route is closed. */
#pragma once

#include "router/contexts.h"
#include "router/host_memory.h"

typedef struct ob_route {
    int server, suggested;
    CUresult failure;
    bool is_mixed, needs_no_context, is_visiting;
} ob_route;

#define OB_ROUTE_ANYWHERE ((ob_route){.server = OB_NO_SERVER, .suggested = OB_NO_SERVER})

/* Allocations have the drivers' own handles, so those of the router carry the server's number, plus one. */
enum { OB_ALLOCATION_TAG_SHIFT = 56 };

static inline int ob_server_claiming(uint64_t address)
{
    for (int server = 0; server < ob_server_count; server++)
        if (ob_seats[server] != NULL && ob_seats[server]->has_claimed(address))
            return server;
    return OB_NO_SERVER;
}

/* The server whose device memory is at `address`. */
static inline int ob_server_holding(uint64_t address)
{
    return ob_window_worker_at(address) >= 0 ? ob_server_at(address) : ob_server_claiming(address);
}

static inline int ob_server_of_stream(CUstream stream)
{
    return ob_server_of(ob_handle_of(stream) > ob_handle_of(CU_STREAM_PER_THREAD) ? (void *)stream
                                                                                  : ob_current_context);
}

/* Whether `address` is device memory of another server than the stream's. */
static inline bool ob_is_elsewhere(uint64_t address, CUstream stream)
{
    int holder = ob_server_holding(address), server = ob_server_of_stream(stream);
    return holder != server && holder != OB_NO_SERVER && server != OB_NO_SERVER;
}

static inline void ob_route_to(ob_route *route, int server)
{
    if (route->server == OB_NO_SERVER)
        route->server = server;
    else
        route->is_mixed |= server != OB_NO_SERVER && server != route->server;
}

static inline void ob_route_handle(ob_route *route, const void *handle)
{
    ob_route_to(route, ob_server_of(handle));
}

static inline void ob_route_stream(ob_route *route, CUstream stream)
{
    ob_route_to(route, ob_server_of_stream(stream));
}

static inline void ob_route_device(ob_route *route, CUdevice *device)
{
    ob_device found = ob_device_at(*device);
    ob_route_to(route, found.server);
    route->needs_no_context = true;
    *device = found.ordinal;
}

void ob_route_location(ob_route *route, CUmemLocation *location);
void ob_route_address(ob_route *route, uint64_t address);
void ob_route_allocation(ob_route *route, CUmemGenericAllocationHandle *handle);

static inline CUmemGenericAllocationHandle ob_route_tag_allocation(const ob_route *route,
                                                                   CUmemGenericAllocationHandle handle)
{
    return handle | (uint64_t)(route->server + 1) << OB_ALLOCATION_TAG_SHIFT;
}

/* Ends the choice, and returns it. */
static inline int ob_route_settle(ob_route *route)
{
    if (route->server == OB_NO_SERVER)
        route->server = route->suggested != OB_NO_SERVER ? route->suggested : ob_current_server();
    return route->server;
}

CUresult ob_route_open_slowly(ob_route *route, const char *function);

static inline CUresult ob_route_open(ob_route *route, const char *function)
{
    bool is_plain = ob_route_settle(route) == ob_current_server() && !route->is_mixed && route->failure == CUDA_SUCCESS;
    return ob_likely(is_plain) ? CUDA_SUCCESS : ob_route_open_slowly(route, function);
}

static inline CUresult ob_route_close(const ob_route *route, CUresult result)
{
    if (ob_unlikely(route->is_visiting))
        ob_context_end_visit(route->server);
    return result;
}

/* All three steps, for hand-written code. `symbol` is a member of ob_shim. */
#define OB_ROUTE_CALL(route, symbol, ...)                                                                              \
    ob_route_close(route, ((route)->failure = ob_route_open(route, #symbol)) != CUDA_SUCCESS                           \
                              ? (route)->failure                                                                       \
                              : ob_shims[(route)->server].symbol(__VA_ARGS__))
