/* Each server has a window of addresses that the client keeps free, so that one address means one thing in both
 * processes. Linux puts nothing between 64 and 80 TiB of its own accord, whatever the stack limit or layout. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define OB_FIRST_WINDOW (UINT64_C(64) << 40)
#define OB_WINDOW_SIZE (UINT64_C(4) << 40)
enum { OB_WINDOW_COUNT = 4 };

/* Offsets in a window: handles, which are never mapped; the client's pinned memory; all that the worker maps. */
#define OB_HOST_ZONE (UINT64_C(256) << 30)
#define OB_WORKER_ZONE (UINT64_C(1) << 40)

/* Handles count up from the window's start, and are never used twice. */
enum { OB_HANDLE_STEP = 16, OB_HANDLE_PICKED_BY_CLIENT = 8 };

/* The driver keeps pool and graph memory in this range while it has room, wherever the worker's other mappings are. */
#define OB_DRIVER_ZONE_START (UINT64_C(8) << 30)
#define OB_DRIVER_ZONE_END (UINT64_C(1) << 40)

static inline bool ob_window_is_drivers(uint64_t address, uint64_t size)
{
    return address >= OB_DRIVER_ZONE_START && address < OB_DRIVER_ZONE_END && size <= OB_DRIVER_ZONE_END - address;
}

/* The number of the window whose worker zone holds `address`, or -1. */
static inline int ob_window_worker_at(uint64_t address)
{
    uint64_t number = (address - OB_FIRST_WINDOW) / OB_WINDOW_SIZE;
    return number < OB_WINDOW_COUNT && address % OB_WINDOW_SIZE >= OB_WORKER_ZONE ? (int)number : -1;
}

static inline bool ob_window_is_valid(uint64_t window)
{
    uint64_t offset = window - OB_FIRST_WINDOW;
    return offset % OB_WINDOW_SIZE == 0 && offset / OB_WINDOW_SIZE < OB_WINDOW_COUNT;
}
