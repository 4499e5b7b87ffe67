#include "client/session/commands.h"

#include "client/kernel/host_function.h"
#include "client/memory/spares.h"
#include "client/model/capture.h"
#include "client/model/context.h"
#include "client/session/inbox.h"
#include "client/session/ring.h"
#include "client/session/session.h"
#include "client/session/tickets.h"
#include "client/session/waits.h"

enum {
    SELECT_SIZE = sizeof(ob_command_head) + sizeof(ob_selection),
    CALLS_PER_COUNT = 4096,
};

static ob_selection selected = {.thread = UINT32_MAX};

bool ob_commands_start(void)
{
    return ob_ring_start();
}

void ob_commands_after_fork(void)
{
    selected.thread = UINT32_MAX;
    ob_ring_after_fork();
}

void ob_commands_wake_all(void)
{
    ob_ring_wake_all();
    ob_thread_wake_all();
    ob_doorbell_ring(&ob_ticket_doorbell);
}

static uint8_t *put_head(uint8_t *at, unsigned op, ob_how how, size_t size)
{
    ob_command_head head = {(uint16_t)op, how == OB_WAIT, (uint32_t)size};
    ob_put_value(&at, &head, sizeof head);
    return at;
}

/* Room in the ring for `size` bytes, after telling the worker whose they are. Null if the session has ended. */
static inline uint8_t *reserve(const ob_thread *thread, size_t size)
{
    uint8_t *at = ob_ring_reserve(SELECT_SIZE + size);
    const ob_context *context = ob_thread_call_context(thread);
    ob_selection wanted = {thread->id, thread->capture_mode, context != NULL && context->active ? context->node.id : 0};
    if (ob_unlikely(at != NULL && (wanted.thread != selected.thread || wanted.capture_mode != selected.capture_mode ||
                                   wanted.context != selected.context))) {
        selected = wanted;
        at = put_head(at, OB_COMMAND_SELECT, OB_POST, sizeof wanted);
        ob_put_value(&at, &wanted, sizeof wanted);
    }
    return at;
}

CUresult ob_command_begin(ob_thread *thread, ob_how how, ob_op op, size_t size, uint8_t **arguments)
{
    uint8_t *at;
    if (ob_likely(how == OB_POST)) {
        if (ob_unlikely(size > OB_RING_MAX_ENTRY))
            return CUDA_ERROR_INVALID_VALUE;
        if (ob_unlikely(thread->uncounted_calls >= CALLS_PER_COUNT))
            ob_thread_count_calls(thread);
        if (ob_unlikely((at = reserve(thread, sizeof(ob_command_head) + size)) == NULL))
            return ob_the_session.ended;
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

CUresult ob_command_post(const uint8_t *end)
{
    ob_ring_commit(end);
    ob_ring_wake_sender();
    return CUDA_SUCCESS;
}

CUresult ob_command_lend_bulk(const void *bytes, size_t size, const ob_context *landing)
{
    bool is_queued = ob_ring_lend(bytes, size, landing != NULL ? landing->node.id : 0);
    return is_queued ? CUDA_SUCCESS : ob_the_session.ended;
}

void ob_commands_catch_up(void)
{
    if (ob_the_ring.overflow.size > 0)
        ob_ring_clear_overflow();
}

CUresult ob_commands_flush(void)
{
    return ob_ring_drain() ? CUDA_SUCCESS : ob_the_session.ended;
}

typedef struct awaited {
    ob_condition ready;
    void *argument;
} awaited;

static bool is_over(void *argument)
{
    const awaited *what = argument;
    return what->ready(what->argument) || ob_the_session.ended != CUDA_SUCCESS;
}

static bool read_until_over(void *argument)
{
    if (is_over(argument))
        return true;
    ob_inbox_poll();
    return is_over(argument);
}

CUresult ob_commands_await(ob_thread *thread, ob_doorbell *doorbell, ob_condition ready, void *argument)
{
    ob_wait wait = ob_wait_begin();
    awaited what = {ready, argument};
    ob_the_session.waiting_threads++;
    ob_pause();
    ob_ring_send_now();
    ob_link_spin(ob_the_session.member.link, true);
    bool is_done = ob_spin_patiently_until(read_until_over, &what);
    ob_link_spin(ob_the_session.member.link, false);
    if (!is_done)
        ob_doorbell_sleep(doorbell, is_over, &what, -1);
    ob_resume();
    ob_the_session.waiting_threads--;
    ob_wait_end_round_trip(wait, thread);
    return ready(argument) ? CUDA_SUCCESS : ob_the_session.ended;
}

static bool append_waited(ob_thread *thread)
{
    const ob_buffer *command = &thread->command;
    bool in_bulk = command->size > OB_RING_MAX_ENTRY;
    if (in_bulk && ob_command_lend_bulk(command->bytes, command->size, NULL) != CUDA_SUCCESS)
        return false;
    uint8_t *at = reserve(thread, in_bulk ? sizeof(ob_command_head) : command->size);
    if (at == NULL)
        return false;
    if (in_bulk)
        at = put_head(at, OB_COMMAND_IN_BULK, OB_WAIT, 0);
    else
        ob_put_value(&at, command->bytes, command->size);
    thread->answered = false;
    thread->waiting = true;
    ob_ring_commit(at);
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
        if (!append_waited(thread) || ob_commands_await(thread, &thread->doorbell, is_answered, thread) != CUDA_SUCCESS)
            return ob_the_session.ended;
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
