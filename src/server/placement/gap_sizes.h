/* A load puts each variable into the smallest gap that fits it, and of equal gaps into the one that has been so the
 * longest. With several gaps to open, their sizes and their order decide which. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct ob_gap {
    uint64_t start;
    uint64_t least, most; /* what its variables take, and what there is room for */
    uint64_t size;
    size_t first_use;
} ob_gap;

typedef struct ob_wanted_place {
    uint64_t address, size;
    uint64_t turn; /* the driver allocates in the order of these */
} ob_wanted_place;

/* Sets each gap's size and sorts them into the order in which to open them, so that the places are filled as wanted if
 * that can be done. The places get sorted by turn. All sizes are multiples of `step`. */
void ob_gaps_choose_sizes(ob_gap *gaps, size_t gap_count, ob_wanted_place *places, size_t count, uint64_t step);
