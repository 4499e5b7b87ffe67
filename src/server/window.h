/* Keeps the worker's mappings, and so the driver's, inside the window that the client keeps free. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* Plugs every gap in the address space outside the window's worker zone. Call before the driver loads. */
ob_status ob_window_confine(uint64_t window, ob_error *error);

/* Whether these addresses were all plugged, and so hold nothing of the worker's own: they may be mapped over. */
bool ob_window_is_plugged(uint64_t address, size_t size);

/* Plugs them again. */
bool ob_window_plug(uint64_t address, size_t size);
