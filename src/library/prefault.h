/* Prefaulting: threads that give fresh memory its pages before the lanes write to it. Left alone, all the lanes fault
 * on one huge page at once, each clears a page of its own, and all but one throw theirs away: one core's speed in all.
 */
#pragma once

#include <semaphore.h>
#include <stdatomic.h>

#include "base/buffer.h"

/* All zeroes is an idle one. It is for one thread. */
typedef struct ob_prefault {
    ob_buffer steps; /* each lies within one huge page */
    size_t size;     /* of those that no thread has been started for */
    atomic_size_t next;
    unsigned thread_count;
    sem_t ended;
} ob_prefault;

/* Memory that is about to be overwritten, in that order. Its contents are left as they are. */
void ob_prefault_add(ob_prefault *prefault, void *bytes, size_t size);

/* Starts threads, if enough was added to pay for them. */
void ob_prefault_start(ob_prefault *prefault);

/* Drops what is left to do. No thread touches the memory after this. */
void ob_prefault_stop(ob_prefault *prefault);
