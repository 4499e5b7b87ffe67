/* Delivery of memory events to their subscribers. */
#pragma once

#include "outboard/memory_events.h"

void ob_events_publish(ob_memory_event_kind kind, uintptr_t address, size_t size, const char *cause);

/* Keeps other threads from publishing; it nests. The holder must not allocate, free or unmap: a release of watched
 * memory waits for the thread that reads the kernel's events, and that thread waits for this lock. */
void ob_events_lock(void);
void ob_events_unlock(void);
