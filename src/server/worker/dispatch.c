#include "server/worker/dispatch.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/thread.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/outbox.h"
#include "server/progress/fault.h"
#include "server/worker/executor.h"

#define CREDIT_INTERVAL (OB_COMMAND_WINDOW / 8)

/* A queue that always holds the batch that ran last, so that its two ends never touch the same pointer. */
static ob_batch first_batch;
static ob_batch *newest = &first_batch;
static _Atomic size_t received_bytes;
static OB_CACHE_ALIGNED _Atomic size_t consumed_bytes;
static OB_CACHE_ALIGNED ob_doorbell batch_added;

/* The dispatcher's own. */
static OB_CACHE_ALIGNED ob_selection selection;
static ob_call call = {.is_dispatchers = true};
static ob_buffer waited_command;
static int64_t arrival;

int64_t ob_dispatch_arrival(void)
{
    return arrival;
}

bool ob_dispatch_enqueue(ob_batch *batch)
{
    atomic_store_explicit(&received_bytes, received_bytes + batch->size, memory_order_relaxed);
    bool within_window = received_bytes - consumed_bytes <= OB_COMMAND_WINDOW;
    batch->arrived = ob_now();
    atomic_init(&batch->next, NULL);
    atomic_store_explicit(&newest->next, batch, memory_order_release); /* pairs with has_next */
    newest = batch;
    ob_doorbell_ring(&batch_added);
    return within_window;
}

bool ob_dispatch_is_idle(void)
{
    return consumed_bytes == received_bytes;
}

void ob_dispatch_await_idle(int64_t patience)
{
    enum { NAP_MICROSECONDS = 20 };
    for (int64_t deadline = ob_now() + patience; !ob_dispatch_is_idle() && ob_now() < deadline;)
        usleep(NAP_MICROSECONDS);
}

static _Noreturn void refuse_framing(void)
{
    ob_outbox_give_up("the client sent a malformed batch of commands");
}

static void append(ob_buffer *buffer, const void *bytes, size_t size)
{
    uint8_t *to = buffer->size + size <= OB_MAX_COMMAND ? ob_buffer_extend(buffer, size) : NULL;
    if (to == NULL)
        ob_outbox_give_up("no memory for a command of %zu bytes", buffer->size + size);
    memcpy(to, bytes, size);
}

static void select_thread(const void *arguments, size_t size)
{
    if (size != sizeof selection)
        refuse_framing();
    memcpy(&selection, arguments, size);
    if (selection.thread >= OB_MAX_THREADS || selection.capture_mode > CU_STREAM_CAPTURE_MODE_RELAXED)
        refuse_framing();
    call.thread = selection.thread;
    if (selection.context != call.context) {
        call.context = selection.context;
        ob_call_select_context(&call);
        ob_driver_relax_mode(); /* captures are begun, and policed, on the executors */
    }
}

static void run_from_bulk(void)
{
    ob_reader bulk = ob_reader_over(call.bulk.bytes, call.bulk.size);
    ob_command_head head;
    ob_get_value(&bulk, &head, sizeof head);
    ob_get_bytes(&bulk, head.size);
    if (!ob_reader_finished(&bulk))
        refuse_framing();
    ob_executor_run(selection, &call.bulk);
}

static void run_command(ob_command_head head, uint8_t *arguments)
{
    if (head.op == OB_COMMAND_SELECT) {
        select_thread(arguments, head.size);
        return;
    }
    if (head.op == OB_COMMAND_IN_BULK) {
        run_from_bulk();
    } else if (head.waited) {
        append(&waited_command, arguments - sizeof head, sizeof head + head.size);
        ob_executor_run(selection, &waited_command);
    } else if (ob_unlikely(head.op == OB_OP_obCaptureBegin || head.op == OB_OP_obCaptureEnd)) {
        append(&waited_command, arguments - sizeof head, sizeof head + head.size);
        ob_executor_run_posted(selection, &waited_command);
    } else {
        CUresult result = ob_call_run(&call, head.op, arguments, head.size);
        if (ob_unlikely(result != CUDA_SUCCESS))
            ob_fault_report(call.context, head.op, result);
    }
    if (ob_unlikely(call.bulk.bytes != NULL))
        ob_buffer_free(&call.bulk);
    if (ob_unlikely(call.landed != NULL)) {
        ob_lease unused = ob_staging_landed(call.landed);
        ob_staging_end_lease(&unused);
        call.landed = NULL;
    }
}

static void run_commands(const ob_batch *batch)
{
    arrival = batch->arrived;
    for (ob_reader commands = ob_reader_over(batch->bytes, batch->size); commands.at != commands.end;) {
        ob_command_head head;
        ob_get_value(&commands, &head, sizeof head);
        uint8_t *arguments = ob_get_bytes(&commands, head.size);
        if (ob_unlikely(arguments == NULL))
            refuse_framing();
        run_command(head, arguments);
    }
}

static void keep_bulk(ob_batch *batch)
{
    if (call.landed != NULL)
        refuse_framing();
    if (batch->has_landed) {
        call.landed = batch->bytes;
        call.landed_size = batch->size;
        batch->bytes = NULL;
        return;
    }
    if (call.bulk.bytes != NULL) {
        append(&call.bulk, batch->bytes, batch->size);
        return;
    }
    call.bulk = (ob_buffer){batch->bytes, batch->size, batch->size};
    batch->bytes = NULL;
}

static bool has_next(void *batch)
{
    return atomic_load_explicit(&((ob_batch *)batch)->next, memory_order_acquire) != NULL;
}

static void *dispatch(void *unused)
{
    (void)unused;
    size_t credited_bytes = 0;
    for (ob_batch *batch = &first_batch;;) {
        ob_doorbell_wait_patiently(&batch_added, has_next, batch);
        ob_batch *finished = batch;
        batch = batch->next;
        if (finished != &first_batch)
            free(finished);

        if (batch->type == OB_MESSAGE_BULK)
            keep_bulk(batch);
        else
            run_commands(batch);
        free(batch->bytes);
        batch->bytes = NULL;

        size_t consumed = atomic_fetch_add(&consumed_bytes, batch->size) + batch->size;
        if (consumed - credited_bytes >= CREDIT_INTERVAL) {
            credited_bytes = consumed;
            ob_outbox_send_express((ob_notice){.type = OB_NOTICE_CREDIT, .detail = consumed}, NULL);
        }
    }
    return NULL;
}

bool ob_dispatch_start(void)
{
    return ob_thread_start("ob-dispatch", dispatch, NULL);
}
