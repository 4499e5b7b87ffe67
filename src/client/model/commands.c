#include "client/model/commands.h"

#include "client/model/arena.h"
#include "client/model/capture.h"
#include "client/model/context.h"
#include "client/model/host_function.h"
#include "client/model/spares.h"
#include "client/session/transfer_progress.h"
#include "generated/client_calls.h"

enum {
    SELECT_SIZE = sizeof(ob_command_head) + sizeof(ob_selection),
    CALLS_PER_COUNT = 4096,
};

/* Any other command is taken to change the device's memory. */
static const bool never_writes[OB_OP_COUNT] = {
    [OB_OP_obDownload] = true,         [OB_OP_obDownloadNow] = true,       [OB_OP_obReadAhead] = true,
    [OB_OP_obStreamMark] = true,       [OB_OP_obStreamPublish] = true,     [OB_OP_obEcho] = true,
    [OB_OP_cuCtxSynchronize] = true,   [OB_OP_cuStreamSynchronize] = true, [OB_OP_cuEventDestroy_v2] = true,
    [OB_OP_obProfileCorrelate] = true, [OB_OP_obProfileClock] = true,
};

static uint8_t *put_head(uint8_t *at, unsigned op, ob_how how, size_t size)
{
    ob_command_head head = {(uint16_t)op, how == OB_WAIT, (uint32_t)size};
    ob_put_value(&at, &head, sizeof head);
    return at;
}

/* Room in the ring for `size` bytes, after telling the worker whose they are. Null if the session has ended. */
static inline uint8_t *reserve(const ob_thread *thread, size_t size)
{
    ob_selection *selected = &ob_model_of(thread)->selected;
    uint8_t *at = ob_ring_reserve(&thread->session->ring, SELECT_SIZE + size);
    const ob_context *context = ob_thread_call_context(thread);
    ob_selection wanted = {thread->id, thread->capture_mode, context != NULL && context->active ? context->node.id : 0};
    if (ob_unlikely(at != NULL && (wanted.thread != selected->thread || wanted.capture_mode != selected->capture_mode ||
                                   wanted.context != selected->context))) {
        *selected = wanted;
        at = put_head(at, OB_COMMAND_SELECT, OB_POST, sizeof wanted);
        ob_put_value(&at, &wanted, sizeof wanted);
    }
    return at;
}

CUresult ob_command_begin(ob_thread *thread, ob_how how, ob_op op, size_t size, uint8_t **arguments)
{
    ob_operations *operations = &thread->session->operations;
    if (ob_unlikely(operations->differs[op]))
        return ob_operations_refuse(operations, op, thread->entry, thread->session->connection.server);
    ob_model_of(thread)->possible_writes += !never_writes[op];
    thread->last_op = op;
    uint8_t *at;
    if (ob_likely(how == OB_POST)) {
        if (ob_unlikely(size > OB_RING_MAX_ENTRY))
            return CUDA_ERROR_INVALID_VALUE;
        if (ob_unlikely(thread->uncounted_calls >= CALLS_PER_COUNT))
            ob_thread_count_calls(thread);
        if (ob_unlikely((at = reserve(thread, sizeof(ob_command_head) + size)) == NULL))
            return thread->session->ended;
    } else {
        if (size > OB_MAX_COMMAND - sizeof(ob_command_head))
            return CUDA_ERROR_INVALID_VALUE;
        ob_buffer_reset(&thread->command);
        if ((at = ob_buffer_extend(&thread->command, sizeof(ob_command_head) + size)) == NULL)
            return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *arguments = put_head(at, op, how, size);
    return CUDA_SUCCESS;
}

CUresult ob_command_post(ob_thread *thread, const uint8_t *end)
{
    ob_ring_commit(&thread->session->ring, end);
    ob_ring_wake_sender(&thread->session->ring);
    return CUDA_SUCCESS;
}

CUresult ob_command_lend_bulk(ob_thread *thread, const void *bytes, size_t size, const ob_context *landing)
{
    bool is_queued = ob_ring_lend(&thread->session->ring, bytes, size, landing != NULL ? landing->node.id : 0);
    return is_queued ? CUDA_SUCCESS : thread->session->ended;
}

void ob_commands_catch_up(ob_thread *thread)
{
    if (thread->session->ring.overflow.size > 0)
        ob_ring_clear_overflow(thread->session);
}

CUresult ob_commands_flush(ob_thread *thread)
{
    return ob_ring_drain(thread->session) ? CUDA_SUCCESS : thread->session->ended;
}

void ob_commands_mark_progress(ob_thread *thread, size_t size)
{
    if (ob_transfer_is_shown() && size > 0)
        ob_submit_obEcho(thread, OB_POST, size);
}

CUresult ob_after_wait_slowly(ob_thread *thread, CUresult result)
{
    if (ob_model_of(thread)->spares_are_due)
        ob_spares_give_back_stale(thread);
    if (ob_model_of(thread)->arenas_are_due)
        ob_arenas_after_wait(thread);
    return result != CUDA_SUCCESS ? result : ob_failure_hear(thread);
}

static bool append_waited(ob_thread *thread)
{
    const ob_buffer *command = &thread->command;
    bool in_bulk = command->size > OB_RING_MAX_ENTRY;
    if (in_bulk && ob_command_lend_bulk(thread, command->bytes, command->size, NULL) != CUDA_SUCCESS)
        return false;
    uint8_t *at = reserve(thread, in_bulk ? sizeof(ob_command_head) : command->size);
    if (at == NULL)
        return false;
    if (in_bulk)
        at = put_head(at, OB_COMMAND_IN_BULK, OB_WAIT, 0);
    else
        ob_put_value(&at, command->bytes, command->size);
    thread->answered = false;
    thread->waiting = thread->session;
    ob_ring_commit(&thread->session->ring, at);
    return true;
}

static bool is_answered(void *thread)
{
    return atomic_load(&((ob_thread *)thread)->answered);
}

CUresult ob_command_wait(ob_thread *thread, ob_reader *reply)
{
    *reply = (ob_reader){0};
    CUresult held = ob_ops[thread->entry].polls ? CUDA_SUCCESS : ob_host_function_hold_all(thread);
    if (held != CUDA_SUCCESS)
        return held;
    do {
        if (!append_waited(thread) || ob_session_await(thread, &thread->doorbell, is_answered, thread) != CUDA_SUCCESS)
            return thread->session->ended;
    } while (ob_unlikely(thread->result == CUDA_ERROR_OUT_OF_MEMORY) && ob_spares_give_way(thread));
    *reply = ob_reader_over(thread->reply.bytes, thread->reply.size);
    ob_buffer_reset(&thread->command);

    CUresult result = thread->result;
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY)
        ob_capture_note_failure();
    const ob_context *context = ob_thread_call_context(thread);
    bool selected_nothing = result == CUDA_ERROR_INVALID_CONTEXT && context != NULL && !context->active;
    return selected_nothing ? CUDA_ERROR_CONTEXT_IS_DESTROYED : result;
}
