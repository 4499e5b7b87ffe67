/* Putting commands in order, and waiting for answers. The caller of each function holds the session's lock. Those that
 * wait pause, as lock.h describes; posting does not. */
#pragma once

#include "client/session/lock.h"
#include "client/session/thread.h"
#include "protocol/wire.h"

typedef enum ob_how {
    OB_WAIT, /* the call returns what the driver returned */
    OB_POST, /* the call returns at once, because it is known to succeed */
} ob_how;

static inline ob_how ob_post_if(bool sure)
{
    return sure && !ob_pause_is_forced() ? OB_POST : OB_WAIT;
}

bool ob_commands_start(void);

/* For the generated encoders: begin, write `size` bytes of arguments at `*arguments`, then post or wait. */
CUresult ob_command_begin(ob_thread *thread, ob_how how, ob_op op, size_t size, uint8_t **arguments);
CUresult ob_command_post(const uint8_t *end);
/* `*reply` holds the outputs, if any, until this thread's next command. */
CUresult ob_command_wait(ob_thread *thread, ob_reader *reply);

/* Queues `size` bytes as the bulk of the command that the caller posts next, with no pause in between. They are
 * read when their turn comes to be sent, and so must stay as they are until that command has completed. With a
 * `landing` context, they are an upload of at most OB_COPY_LARGEST_PIECE, and land in its pinned memory. */
CUresult ob_command_lend_bulk(const void *bytes, size_t size, const ob_context *landing);

/* For a call that posts many bytes: pauses between its pieces while the ring is full. */
void ob_commands_catch_up(void);

/* Waits until every command so far has left, and no bulk byte will be read again. It takes no round trip. */
CUresult ob_commands_flush(void);

/* Waits, as a round trip of the calling function, until `ready` or the session ends. Whoever makes it true rings
 * `doorbell`: the thread's own, or `ob_ticket_doorbell`. */
CUresult ob_commands_await(ob_thread *thread, ob_doorbell *doorbell, ob_condition ready, void *argument);

/* These need no lock. */
void ob_commands_wake_all(void);
void ob_commands_after_fork(void);
