/* Putting commands in order, and waiting for answers. The caller of each function holds the client's lock. Those that
 * wait pause, as lock.h describes; posting does not. */
#pragma once

#include "client/model/model.h"
#include "client/session/failure.h"
#include "protocol/wire.h"

typedef enum ob_how {
    OB_WAIT, /* the call returns what the driver returned */
    OB_POST, /* the call returns at once, because it is known to succeed */
} ob_how;

static inline ob_how ob_post_if(bool sure)
{
    return sure && !ob_pause_is_forced() ? OB_POST : OB_WAIT;
}

/* For the generated encoders: begin, write `size` bytes of arguments at `*arguments`, then post or wait. */
CUresult ob_command_begin(ob_thread *thread, ob_how how, ob_op op, size_t size, uint8_t **arguments);
CUresult ob_command_post(ob_thread *thread, const uint8_t *end);
/* `*reply` holds the outputs, if any, until this thread's next command. */
CUresult ob_command_wait(ob_thread *thread, ob_reader *reply);

/* Queues `size` bytes as the bulk of the command that the caller posts next, with no pause in between. They are
 * read when their turn comes to be sent, and so must stay as they are until that command has completed. With a
 * `landing` context, they are an upload of at most OB_COPY_LARGEST_PIECE, and land in its pinned memory. */
CUresult ob_command_lend_bulk(ob_thread *thread, const void *bytes, size_t size, const ob_context *landing);

/* For a call that posts many bytes: pauses between its pieces while the ring is full. */
void ob_commands_catch_up(ob_thread *thread);

/* Waits until every command so far has left, and no bulk byte will be read again. It takes no round trip. */
CUresult ob_commands_flush(ob_thread *thread);

/* The commands so far carry `size` more of the bytes that the progress bar expects: has the worker say when it gets
 * here. */
void ob_commands_mark_progress(ob_thread *thread, size_t size);

CUresult ob_after_wait_slowly(ob_thread *thread, CUresult result);

/* `result`, or in place of success the failure of an earlier posted command. For calls that wait for work. */
static inline CUresult ob_after_wait(ob_thread *thread, CUresult result)
{
    const ob_model *model = ob_model_of(thread);
    bool is_plain = !model->spares_are_due && !model->arenas_are_due && thread->failures[thread->session->number] == 0;
    return ob_likely(is_plain) ? result : ob_after_wait_slowly(thread, result);
}
