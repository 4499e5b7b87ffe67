/* Waited calls may block in the driver, so each client thread has a thread here that runs its own. That also gives the
 * driver the per-thread state that it expects, such as who began a capture. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"
#include "protocol/messages.h"

/* Hands over a whole command, head first, and leaves `command` empty. Only the dispatcher calls this. */
void ob_executor_run(ob_selection selection, ob_buffer *command);

/* The same for a posted command that must run on that thread: keeps its turn by waiting for it, and sends no reply. */
void ob_executor_run_posted(ob_selection selection, ob_buffer *command);

size_t ob_executors_busy(void);
