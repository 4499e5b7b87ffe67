/* Reading the worker's notices. A waiting thread reads for itself; a thread of ours reads the rest of the time. Nothing
 * that runs from here takes the session's lock. */
#pragma once

#include <stdbool.h>

bool ob_inbox_start(void);

/* The kernel's id for that thread of ours. */
int ob_inbox_thread_id(void);

/* Handles what has arrived, unless another thread is doing so. */
void ob_inbox_poll(void);

/* After a failed send: handles what the worker said before it went, which may be the reason. */
void ob_inbox_read_last_words(void);

void ob_inbox_after_fork(void);
