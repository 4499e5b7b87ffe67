/* Getting the driver to put managed memory at given addresses, as placement.h does for the rest. */
#pragma once

#include "server/placement/gap_sizes.h"
#include "server/placement/layout.h"

/* Whether the driver takes the region from a range of its own. */
static inline bool ob_region_lies_apart(const ob_region *region)
{
    return region->is_managed || region->kind < OB_REGION_RESERVATION;
}

/* Takes regions of that sort, and sorts them. It allocates the blocks, keeps the variables' slots free, and makes the
 * range of graph memory. Call it before anything else is placed. */
void ob_place_managed(ob_region *regions, size_t count);

/* Call just before the load of the code that has these __managed__ variables. */
void ob_place_managed_variables(const ob_wanted_place *places, size_t count);

void ob_managed_placement_end(void);
