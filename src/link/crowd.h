/* Chooses which connection to drop when too many have yet to prove a key: the oldest of the largest group. A group is
 * those from one source that have greeted, or that have not. So a flood displaces only itself. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { OB_CROWD_SOURCES = 256 }; /* addresses are hashed to these */

/* All zeroes is an empty crowd. */
typedef struct ob_crowd {
    uint32_t sizes[2 * OB_CROWD_SOURCES];
} ob_crowd;

/* Returns the newcomer's group. */
unsigned ob_crowd_join(ob_crowd *crowd, int socket);

/* `awaits_proof`: it has greeted as a client does, and has not been refused. */
void ob_crowd_regroup(ob_crowd *crowd, unsigned *group, bool awaits_proof);
void ob_crowd_leave(ob_crowd *crowd, unsigned group);
unsigned ob_crowd_largest_group(const ob_crowd *crowd);
