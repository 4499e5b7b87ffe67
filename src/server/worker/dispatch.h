/* Runs the client's commands in the order in which they were sent. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "protocol/messages.h"

/* The body of a COMMANDS or BULK message. */
typedef struct ob_batch {
    _Atomic(struct ob_batch *) next;
    ob_message_type type;
    size_t size;
    int64_t arrived;
    uint8_t *bytes;  /* from malloc, unless they have landed */
    bool has_landed; /* in memory from `ob_staging_land` */
} ob_batch;

bool ob_dispatch_start(void);

/* Takes over a batch from malloc. Only the receiving thread calls this. False if the client has overrun its window. */
bool ob_dispatch_enqueue(ob_batch *batch);

/* When the command that is being dispatched arrived, by ob_now. Only for the dispatcher. */
int64_t ob_dispatch_arrival(void);

/* Whether every batch so far has been run or handed on. */
bool ob_dispatch_is_idle(void);

/* Waits until that is so, or for `patience` nanoseconds. */
void ob_dispatch_await_idle(int64_t patience);
