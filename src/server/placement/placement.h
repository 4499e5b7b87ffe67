/* Getting the driver to put memory at given addresses, which no call of its can ask for. docs/internals/move.md says
 * how it picks them, and how that is steered. Every address is checked, so a driver that picks otherwise only makes the
 * move fail. These are for the worker that arrives, and end it if they fail. */
#pragma once

#include "server/placement/gap_sizes.h"
#include "server/placement/layout.h"

/* The driver hands out addresses by the slot. Smaller blocks share slots, and so do smaller variables. */
#define OB_SLOT (UINT64_C(2) << 20)

/* Where in the window another worker can put its own memory, far from all of the session's. */
uint64_t ob_placement_choose_yard(ob_window window, const ob_region *regions, size_t count);

/* Keeps all of the worker zone free but the yard, until the end. */
void ob_placement_begin(ob_window window, uint64_t yard);
void ob_placement_end(void);

/* Leaves those addresses to the caller, with the mapping that keeps them free. False unless that mapping covers them
 * and the `margin` below. Call it before anything is placed. */
bool ob_placement_set_aside(uint64_t start, uint64_t end, uint64_t margin);

/* A block is allocated in the current context, whose name is given. */
void ob_place_block(ob_handle context, uint64_t address, size_t size);
void ob_place_reservation(uint64_t address, size_t size);

/* Between these two, a module is loaded in the current context, and its variables fall where they are listed. The first
 * turns the list into that of their allocations, and returns its length. */
size_t ob_place_variables_begin(ob_handle context, ob_wanted_place *places, size_t count);
void ob_place_variables_end(ob_handle context, const ob_wanted_place *places, size_t count);

/* Call after freeing what was placed there. */
void ob_placement_note_freed(uint64_t address);
