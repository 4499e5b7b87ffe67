/* The worker's copy of host memory that kernels can reach. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "link/link.h"
#include "mirror/succession.h"
#include "server/progress/mirror_pages.h"

/* Registering pins every page, and a twin comes on top: more than this would only call in the kernel's OOM killer. */
bool ob_mirror_could_fit(size_t size);

CUresult ob_mirror_add(ob_mirror_span span);

/* Queues in the outbox what the device has changed. Called before any news that work has finished; never calls the
 * driver. */
void ob_mirror_collect(void);

/* Reads the body of a MIRROR message, on the receiving thread. */
ob_status ob_mirror_receive(ob_link *link, uint32_t subject, size_t size);

/* Whether these addresses are all mirrored. */
bool ob_mirror_covers(uint64_t address, size_t size);

/* Each counts from before any of its bytes is stored. */
uint64_t ob_mirror_diffs_received(void);

/* For a session that moves. */
typedef struct ob_mirror_exchange {
    ob_replica_position position;
    uint64_t diffs_received, is_busy;
} ob_mirror_exchange;

/* Null if there has never been a mirror. */
ob_replica *ob_mirror_replica(void);

/* Whether no update is partly received, and no request is being served. */
bool ob_mirror_is_between_updates(void);

/* False if there has never been a mirror. */
bool ob_mirror_describe_exchange(ob_mirror_exchange *exchange);

/* Call once the mirrors have their bytes. */
void ob_mirror_resume_exchange(const ob_mirror_exchange *exchange);
