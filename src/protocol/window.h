/* Each server has a window of addresses that the client keeps free, so that one address means one thing in both
 * processes. A window holds, in this order: handles, which are never mapped; the client's pinned memory (the host
 * zone); and all that the worker maps (the worker zone). */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/compiler.h"

typedef struct ob_window {
    uint64_t start, size; /* the size is a power of two, and the start a multiple of it */
} ob_window;

/* Linux puts nothing between 64 and 80 TiB of its own accord, whatever the stack limit or layout. One server has all of
 * that, and each of several a quarter. A client with fewer address bits takes a smaller window, lower down. */
#define OB_FIRST_WINDOW (UINT64_C(64) << 40)
#define OB_LARGEST_WINDOW (UINT64_C(16) << 40)
#define OB_SMALLEST_WINDOW (UINT64_C(32) << 30)
enum { OB_WINDOW_COUNT = 4 };
#define OB_WINDOW_SIZE (OB_LARGEST_WINDOW / OB_WINDOW_COUNT)

/* Where the zones begin in a window of at least OB_WINDOW_SIZE. A smaller one has the same proportions. */
#define OB_HOST_ZONE (OB_WINDOW_SIZE / 16)
#define OB_WORKER_ZONE (OB_WINDOW_SIZE / 4)

/* Handles count up from the window's start, and are never used twice. */
enum { OB_HANDLE_STEP = 16, OB_HANDLE_PICKED_BY_CLIENT = 8 };

/* NVIDIA's driver does not start without room here for its own use. The heap of device-side malloc lies in it. */
#define OB_DRIVER_ZONE_START (UINT64_C(8) << 30)
#define OB_DRIVER_ZONE_END (UINT64_C(16) << 30)

static inline uint64_t ob_window_host_zone(ob_window window)
{
    return window.start + ob_min(window.size / 16, OB_HOST_ZONE);
}

static inline uint64_t ob_window_worker_zone(ob_window window)
{
    return window.start + ob_min(window.size / 4, OB_WORKER_ZONE);
}

static inline uint64_t ob_window_end(ob_window window)
{
    return window.start + window.size;
}

/* With several servers: the number of the one whose worker zone holds `address`, or -1. */
static inline int ob_window_worker_at(uint64_t address)
{
    uint64_t number = (address - OB_FIRST_WINDOW) / OB_WINDOW_SIZE;
    return number < OB_WINDOW_COUNT && address % OB_WINDOW_SIZE >= OB_WORKER_ZONE ? (int)number : -1;
}

static inline bool ob_window_is_valid(ob_window window)
{
    return window.size >= OB_SMALLEST_WINDOW && window.size <= OB_LARGEST_WINDOW &&
           (window.size & (window.size - 1)) == 0 && window.start % window.size == 0 && window.start > 0 &&
           window.start < OB_FIRST_WINDOW + OB_LARGEST_WINDOW;
}
