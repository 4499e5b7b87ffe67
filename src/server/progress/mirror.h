/* The worker's copy of host memory that kernels can reach. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "link/link.h"

/* Queues in the outbox what the device has changed. Called before any news that work has finished; never calls the
 * driver. */
void ob_mirror_collect(void);

/* Reads the body of a MIRROR message, on the receiving thread. */
ob_status ob_mirror_receive(ob_link *link, uint32_t subject, size_t size);

/* Whether these addresses are all mirrored. */
bool ob_mirror_covers(uint64_t address, size_t size);
