/* Getting the driver to put managed memory at given addresses, as placement.h does for the rest. */
#pragma once

#include "server/placement/layout.h"

/* Allocates the blocks, which are in the order of their addresses. Call it before anything else is placed. */
void ob_place_managed(const ob_region *blocks, size_t count);
