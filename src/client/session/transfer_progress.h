/* The progress bar of long copies. Without a terminal these do nothing. */
#pragma once

#include "client/session/thread.h"

typedef enum ob_direction { OB_UP, OB_DOWN } ob_direction;

/* A shorter copy is not worth following. */
enum { OB_TRANSFER_MIN = 128 << 10 };

void ob_transfer_progress_start(void);
bool ob_transfer_is_shown(void);

/* So many more bytes are to travel, or have arrived. Any thread may call these. */
void ob_transfer_expect(ob_direction direction, size_t size);
void ob_transfer_advance(ob_direction direction, size_t size);
