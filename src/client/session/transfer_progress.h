/* How far long copies have got, for the progress bar on a terminal and for Ctrl-C. Any thread may call these. */
#pragma once

#include "client/session/thread.h"
#include "protocol/cuda/copy.h"

typedef enum ob_direction { OB_UP, OB_DOWN } ob_direction;

void ob_transfer_progress_start(void);
bool ob_transfer_is_shown(void);

/* So many more bytes are to travel, or have arrived. */
void ob_transfer_expect(ob_direction direction, size_t size);
void ob_transfer_advance(ob_direction direction, size_t size);

/* For how long, in all, the bytes of long copies have been travelling. */
int64_t ob_transfer_time(void);

/* What is left, in both directions. */
typedef struct ob_transfer_outlook {
    uint64_t number; /* changes whenever nothing is */
    uint64_t bytes;
    int64_t time; /* zero if not known */
    bool is_long;
} ob_transfer_outlook;

ob_transfer_outlook ob_transfer_look_ahead(void);

/* As `ob_log`, in place of the bar. */
void ob_transfer_say(const char *format, ...) OB_PRINTF(1, 2);
