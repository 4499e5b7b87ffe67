/* A CUDA worker's main thread: it reads the link, and never calls the driver. */
#include "server/worker/worker.h"

#include <malloc.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/deadline.h"
#include "base/doorbell.h"
#include "base/log.h"
#include "content/codec.h"
#include "content/digest.h"
#include "link/engine.h"
#include "protocol/cuda/mirror.h"
#include "protocol/release.h"
#include "protocol/window.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/core/outbox.h"
#include "server/core/window.h"
#include "server/memory/steering.h"
#include "server/move/arrival.h"
#include "server/move/departure.h"
#include "server/progress/download_flow.h"
#include "server/progress/fault.h"
#include "server/progress/host_call.h"
#include "server/progress/mirror.h"
#include "server/progress/page_fetch.h"
#include "server/progress/progress.h"
#include "server/transfer/cache.h"
#include "server/transfer/parcel.h"
#include "server/worker/dispatch.h"
#include "server/worker/executor.h"
#include "server/worker/upkeep.h"

typedef struct arrival {
    ob_link *link;
    ob_status status;
    size_t size;
} arrival;

/* Exiting is the quickest way to give the GPU back, and works even while other threads are stuck in the driver. */
static void exit_unless_ok(const ob_link *link, ob_status status)
{
    if (status == OB_OK)
        return;
    if (ob_link_ran_out(link))
        ob_log("ending a session: the server is out of memory");
    ob_cache_finish();
    _exit(EXIT_SUCCESS);
}

static bool has_arrived(void *argument)
{
    arrival *next = argument;
    next->status = ob_link_poll(next->link, &next->size);
    return next->status != OB_AGAIN;
}

static bool sleep_until_arrival(void *argument, int64_t timeout)
{
    arrival *next = argument;
    int64_t deadline = timeout >= 0 ? ob_now() + timeout : OB_NO_DEADLINE;
    for (int left_ms; (left_ms = ob_timeout_until(deadline)) != 0;) {
        ob_link_wait(next->link, left_ms);
        if (has_arrived(next))
            return true;
    }
    return false;
}

/* Returns the size of the body, which the caller then reads. */
static size_t receive_head(ob_link *link, ob_message_head *head)
{
    arrival next = {.link = link};
    ob_await_patiently(has_arrived, sleep_until_arrival, &next);
    exit_unless_ok(link, next.status);
    if (next.size < sizeof *head || next.size - sizeof *head > OB_MAX_MESSAGE_BODY)
        ob_outbox_give_up("the client sent a message of %zu bytes", next.size);
    exit_unless_ok(link, ob_link_read(link, head, sizeof *head));
    return next.size - sizeof *head;
}

static ob_window receive_open(ob_link *link, bool *is_arriving)
{
    ob_message_head head;
    ob_move_arrival moved = {0};
    size_t size = receive_head(link, &head);
    *is_arriving = head.type == OB_MESSAGE_MOVE && head.subject == OB_MOVE_ARRIVE && size == sizeof moved;
    if (*is_arriving || (head.type == OB_MESSAGE_OPEN && size == sizeof moved.open))
        exit_unless_ok(link, ob_link_read(link, *is_arriving ? (void *)&moved : &moved.open, size));
    ob_open open = moved.open;
    uint32_t release = head.type == OB_MESSAGE_OPEN ? head.subject : 0;
    if (open.essential_signature != ob_essential_signature() || !ob_window_is_valid(open.window))
        ob_outbox_give_up("the client is Outboard %s and the server " OB_VERSION_STRING
                          ", whose CUDA sessions differ; %s",
                          ob_release_format(release).text, ob_release_advice(release, ob_release_own()));
    if (*is_arriving)
        ob_arrival_prepare(&moved);
    return open.window;
}

static ob_link_place place_upload(void *unused, uint64_t context, size_t size)
{
    (void)unused;
    size_t head = sizeof(ob_message_head);
    return (ob_link_place){size > head ? ob_staging_land(context, size - head) : NULL, head};
}

static void *allocate(size_t size)
{
    void *bytes = malloc(ob_max(size, 1));
    if (bytes == NULL)
        ob_outbox_give_up("the server is out of memory");
    return bytes;
}

static void enqueue(ob_batch arrived)
{
    ob_batch *batch = allocate(sizeof *batch);
    *batch = arrived;
    ob_page_fetch_note_commands();
    if (!ob_dispatch_enqueue(batch))
        ob_outbox_give_up("the client sent more commands than it had credit for");
}

static void receive_batch(ob_link *link, ob_message_type type, size_t size)
{
    void *landed = ob_link_current_place(link).bytes;
    if (landed != NULL && type != OB_MESSAGE_BULK)
        ob_outbox_give_up("the client sent commands as an upload");
    uint8_t *bytes = landed != NULL ? landed : allocate(size);
    exit_unless_ok(link, ob_link_read(link, bytes, size));
    enqueue((ob_batch){.type = type, .size = size, .bytes = bytes, .has_landed = landed != NULL});
}

static void receive_packed_batch(ob_link *link, size_t packed_size, size_t size)
{
    if (ob_link_current_place(link).bytes != NULL || size > OB_CONTENT_PIECE || packed_size >= size)
        ob_outbox_give_up("the client sent malformed compressed commands");
    ob_codec *codec = ob_codec_borrow();
    if (codec == NULL)
        ob_outbox_give_up("the server is out of memory");
    uint8_t *bytes = allocate(size);
    exit_unless_ok(link, ob_link_read(link, ob_codec_buffer(codec), packed_size));
    if (!ob_codec_unpack(codec, OB_PACKING_WHOLE, ob_codec_buffer(codec), packed_size, bytes, size))
        ob_outbox_give_up("the client sent malformed compressed commands");
    ob_codec_return(codec);
    enqueue((ob_batch){.type = OB_MESSAGE_COMMANDS, .size = size, .bytes = bytes});
}

static void receive_message(ob_link *link)
{
    ob_message_head head;
    size_t size = receive_head(link, &head);
    ob_upkeep_begin_message(sizeof head + size);
    switch (head.type) {
    case OB_MESSAGE_COMMANDS:
    case OB_MESSAGE_BULK:
        receive_batch(link, head.type, size);
        break;
    case OB_MESSAGE_PACKED_COMMANDS:
        receive_packed_batch(link, size, head.subject);
        break;
    case OB_MESSAGE_HOST_DONE:
        exit_unless_ok(link, ob_host_call_receive(link, head.subject, size));
        break;
    case OB_MESSAGE_MIRROR:
        if (head.subject == OB_MIRROR_IN_TURN && size == 0)
            ob_dispatch_await_idle(OB_MIRROR_PATIENCE);
        else
            exit_unless_ok(link, ob_mirror_receive(link, head.subject, size));
        break;
    case OB_MESSAGE_PARCEL:
        exit_unless_ok(link, ob_parcel_receive(link, head.subject, size));
        break;
    case OB_MESSAGE_ABANDON:
        exit_unless_ok(link, ob_download_flow_receive(link, size));
        break;
    case OB_MESSAGE_MOVE:
        exit_unless_ok(link, ob_departure_receive(link, head.subject, size));
        break;
    default:
        ob_outbox_give_up("the client sent unknown message %u", head.type);
    }
    ob_upkeep_end_message();
}

static bool is_idle(void)
{
    return ob_dispatch_is_idle() && ob_executors_busy() == 0;
}

/* As one long message, so that the session is not parked meanwhile. */
static void receive_session(ob_link *link)
{
    ob_upkeep_begin_message(0);
    exit_unless_ok(link, ob_arrival_run(link));
    ob_upkeep_end_message();
}

void ob_worker_serve_cuda(ob_link *link, const char *driver_path)
{
    /* Batches come and go by the megabyte; fresh pages for each would cost more than decrypting it. */
    mallopt(M_MMAP_THRESHOLD, OB_MAX_MESSAGE_BODY);
    mallopt(M_TRIM_THRESHOLD, 2 * OB_COMMAND_WINDOW);

    ob_outbox_start(link);
    bool is_arriving;
    ob_window window = receive_open(link, &is_arriving);
    ob_departure_prepare((ob_departure_terms){link, window, is_idle});
    ob_handles_start(window);
    ob_outbox_forward_stdio();
    ob_error error;
    ob_steering_start(window);
    if (ob_window_confine(window, &error) != OB_OK || ob_driver_load(driver_path, &error) != OB_OK)
        ob_outbox_give_up("%s", error.message);
    if (!ob_upkeep_start() || !ob_dispatch_start() || !ob_progress_start() || !ob_fault_start())
        ob_outbox_give_up("cannot start a thread; raise the server's limits on processes and memory");
    ob_link_set_placer(link, place_upload, NULL);
    if (is_arriving)
        receive_session(link);
    for (;;)
        receive_message(link);
}
