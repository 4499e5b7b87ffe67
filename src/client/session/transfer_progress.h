/* The progress bar of long copies. Without a terminal these do nothing. */
#pragma once

#include "client/session/thread.h"

typedef enum ob_direction { OB_UP, OB_DOWN } ob_direction;

/* A shorter copy is not worth following. */
enum { OB_TRANSFER_MIN = 128 << 10 };

void ob_transfer_progress_start(void);

/* So many more bytes are to travel, or have arrived. Any thread may call these. */
void ob_transfer_expect(ob_direction direction, size_t size);
void ob_transfer_advance(ob_direction direction, size_t size);

/* The commands so far carry `size` more of the expected bytes up: has the worker say when it gets here. The caller
 * holds the session's lock. */
void ob_transfer_mark(ob_thread *thread, size_t size);
