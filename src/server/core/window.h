/* Keeps the worker's mappings, and so the driver's, inside the window that the client keeps free. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "protocol/window.h"

/* Plugs every gap in the address space, except in the window's worker zone and below the end of the driver's zone. Call
 * before the driver loads. */
ob_status ob_window_confine(ob_window window, ob_error *error);

/* Plugs what the driver has left of its zone, where it would otherwise put pools. Call once it has started. */
void ob_window_close_driver_zone(void);

/* Lets the driver take more low addresses when it has used up its zone. Call before any thread uses the driver. */
void ob_window_allow_overflow(void);

/* Whether these addresses were all plugged, and so hold nothing of the worker's own: they may be mapped over. */
bool ob_window_is_plugged(uint64_t address, size_t size);

/* Plugs them again. */
bool ob_window_plug(uint64_t address, size_t size);
