#include "server/worker/executor.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/thread.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/outbox.h"
#include "server/progress/core_dump.h"
#include "server/progress/event_times.h"
#include "server/progress/fault.h"
#include "server/progress/progress.h"
#include "server/worker/dispatch.h"

typedef struct executor {
    _Atomic bool busy; /* set by the dispatcher, which then leaves the rest alone; cleared by the executor */
    ob_doorbell doorbell;
    ob_selection selection;
    int64_t arrival;
    ob_buffer command;
} executor;

static executor *_Atomic executors[OB_MAX_THREADS];
static ob_doorbell posted_call_done;

static bool is_busy(void *argument)
{
    executor *self = argument;
    return atomic_load_explicit(&self->busy, memory_order_acquire);
}

static void *run_calls(void *argument)
{
    executor *self = argument;
    ob_call call = {0};
    for (;;) {
        ob_doorbell_wait_patiently(&self->doorbell, is_busy, self);
        ob_selection selection = self->selection;
        int64_t arrival = self->arrival;
        ob_command_head head;
        memcpy(&head, self->command.bytes, sizeof head);

        call.context = selection.context;
        call.thread = selection.thread;
        ob_call_select_context(&call);
        ob_driver_restore_mode(selection.capture_mode);
        bool syncs = head.waited && head.op < OB_OP_COUNT && ob_ops[head.op].syncs;
        if (syncs)
            ob_progress_begin_wait();
        CUresult result = ob_call_run(&call, head.op, self->command.bytes + sizeof head, head.size);
        ob_buffer_reset(&self->command);
        atomic_store_explicit(&self->busy, false, memory_order_release);

        if (head.waited ? ob_result_is_sticky(result) : result != CUDA_SUCCESS)
            ob_fault_report(call.context, head.op, result);
        else if (syncs)
            ob_core_dump_send_if_begun(call.context);
        if (!head.waited) {
            ob_doorbell_ring(&posted_call_done);
            continue;
        }
        if (syncs) {
            ob_event_times_send(call.context);
            ob_progress_end_wait();
        }
        ob_notice reply = {.type = OB_NOTICE_REPLY, .code = result, .subject = selection.thread};
        reply.detail = (uint64_t)(ob_now() - arrival);
        reply.size = call.reply.size;
        if (result == CUDA_SUCCESS && ob_ops[head.op].express)
            ob_outbox_send_express(reply, call.reply.bytes);
        else
            ob_outbox_send(reply, call.reply.bytes);
    }
    return NULL;
}

static executor *executor_for(uint32_t thread)
{
    if (executors[thread] == NULL) {
        executors[thread] = calloc(1, sizeof(executor));
        if (executors[thread] == NULL || !ob_thread_start("ob-executor", run_calls, executors[thread]))
            ob_outbox_give_up("cannot start a thread; raise the server's limits on processes and memory");
    }
    return executors[thread];
}

void ob_executor_run(ob_selection selection, ob_buffer *command)
{
    executor *chosen = executor_for(selection.thread);
    if (is_busy(chosen))
        ob_outbox_give_up("the client sent a call for a thread that is still waiting");
    ob_buffer spare = chosen->command;
    chosen->command = *command;
    *command = spare;
    chosen->selection = selection;
    chosen->arrival = ob_dispatch_arrival();
    atomic_store_explicit(&chosen->busy, true, memory_order_release);
    ob_doorbell_ring(&chosen->doorbell);
}

static bool is_idle(void *argument)
{
    return !is_busy(argument);
}

void ob_executor_run_posted(ob_selection selection, ob_buffer *command)
{
    ob_executor_run(selection, command);
    ob_doorbell_wait(&posted_call_done, is_idle, executors[selection.thread]);
}

size_t ob_executors_busy(void)
{
    size_t count = 0;
    for (size_t i = 0; i < OB_MAX_THREADS; i++)
        count += executors[i] != NULL && is_busy(executors[i]);
    return count;
}
