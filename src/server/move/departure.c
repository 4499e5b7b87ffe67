#include "server/move/departure.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/log.h"
#include "base/thread.h"
#include "protocol/cuda/parcel.h"
#include "server/core/handles.h"
#include "server/core/outbox.h"
#include "server/core/room.h"
#include "server/core/worker_config.h"
#include "server/handover/cached.h"
#include "server/handover/contexts.h"
#include "server/handover/obstacle.h"
#include "server/handover/outlet.h"
#include "server/kernel/images.h"
#include "server/move/census.h"
#include "server/move/code.h"
#include "server/move/contents.h"
#include "server/move/events.h"
#include "server/move/graph_allocations.h"
#include "server/move/graphs.h"
#include "server/move/journal.h"
#include "server/move/memory.h"
#include "server/move/mirrors.h"
#include "server/move/textures.h"
#include "server/move/user_objects.h"
#include "server/move/variables.h"
#include "server/placement/placement.h"
#include "server/progress/mirror.h"
#include "server/progress/park.h"
#include "server/progress/progress.h"
#include "server/transfer/cache.h"

#define TICK (100 * OB_MILLISECOND)
#define REVIEW_INTERVAL (500 * OB_MILLISECOND)
#define RETRY_WHILE_STOPPING OB_SECOND
#define LONGEST_PATIENCE (60 * OB_SECOND)
#define LAST_PATIENCE (100 * OB_MILLISECOND)

enum { POLL_MICROSECONDS = 100 };

static ob_departure_terms terms;

typedef struct given_order {
    ob_move_message what;
    ob_move_order order;
    ob_buffer holdings;
} given_order;

/* From the receiving thread. The client waits for each answer, unless it ends the attempt and begins the next. */
static given_order orders[8];
static _Atomic size_t orders_given, orders_taken;
static ob_doorbell ordered;

/* This thread's own. */
static uint64_t journal_serial;
static bool has_begun_sending, has_sent_devices;
static int64_t failed_at;

/* ---- Whether it can move ---- */

/* OB_AGAIN for what is likely to pass. Does not call the driver, which may be parked. */
static ob_status find_obstacle(ob_error *error)
{
    ob_status status = ob_move_check_forbidden(error);
    if (status == OB_OK)
        status = ob_code_check(error);
    if (status == OB_OK)
        status = ob_graphs_check(error);
    if (status == OB_OK)
        status = ob_census_check(error);
    if (status == OB_OK)
        status = ob_user_objects_check(error);
    return status == OB_OK ? ob_layout_check(error) : status;
}

static ob_status review(ob_error *error)
{
    ob_status status = find_obstacle(error);
    char text[sizeof ob_own_account->move_obstacle] = "";
    snprintf(text, sizeof text, "%.*s", (int)sizeof text - 1, status != OB_OK ? error->message : "");
    memcpy(ob_own_account->move_obstacle, text, sizeof text);
    return status;
}

/* ---- Coming to rest ---- */

/* Synchronizing could block for ever, so it comes only after this. */
static CUresult poll_context(ob_handle name, int64_t deadline)
{
    void *context;
    CUevent event = NULL;
    ob_handles_import(OB_HANDLE_CUcontext, name, &context);
    CUresult result = ob_move_enter(name);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
    if (result == CUDA_SUCCESS && (result = ob_driver.cuCtxRecordEvent(context, event)) == CUDA_SUCCESS)
        while ((result = ob_driver.cuEventQuery(event)) == CUDA_ERROR_NOT_READY && ob_now() < deadline)
            usleep(POLL_MICROSECONDS);
    if (event != NULL)
        ob_driver.cuEventDestroy_v2(event);
    return result == CUDA_SUCCESS ? ob_driver.cuCtxSynchronize() : result; /* which prints what kernels printed */
}

static bool await(bool (*is_so)(void), int64_t deadline)
{
    for (; !is_so(); usleep(POLL_MICROSECONDS))
        if (ob_now() > deadline)
            return false;
    return true;
}

static ob_status come_to_rest(int64_t patience, ob_error *error)
{
    int64_t deadline = ob_now() + patience;
    if (!await(terms.is_idle, deadline) || ob_images_are_waiting())
        return ob_error_set(error, OB_AGAIN, "its calls do not return");
    if (ob_park_is_capturing())
        return ob_error_set(error, OB_AGAIN, "it is in the middle of a stream capture");
    ob_live_contexts contexts;
    ob_contexts_list(&contexts);
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; result == CUDA_SUCCESS && i < contexts.count; i++)
        result = poll_context(contexts.each[i].name, deadline);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY)
        return ob_move_check(result, "wait for its work", error);
    if (result == CUDA_ERROR_NOT_READY || !await(ob_progress_is_idle, deadline + LAST_PATIENCE) ||
        !await(ob_mirror_is_between_updates, deadline))
        return ob_error_set(error, OB_AGAIN, "its work on the GPU does not finish");
    ob_progress_collect(true);
    return find_obstacle(error);
}

/* ---- Sending ---- */

/* What the session has at one moment, or as near as can be while it runs. */
typedef struct snapshot {
    ob_buffer regions;
    ob_live_contexts contexts;
    ob_journal_excerpt journal;
    ob_code_list code;
    ob_draft novelties; /* of the code */
} snapshot;

static ob_status list_regions(ob_buffer *regions, ob_error *error)
{
    ob_status status = ob_layout_list(regions, error);
    return status == OB_OK ? ob_graph_allocations_add_range(regions, error) : status;
}

/* In this order, the journal makes the regions' contexts, and the code is there for the journal. */
static ob_status take_snapshot(snapshot *taken, ob_error *error)
{
    ob_status status = list_regions(&taken->regions, error);
    if (status == OB_OK && (status = ob_contexts_hold(error)) == OB_OK) {
        ob_contexts_list(&taken->contexts);
        ob_contexts_release();
    }
    if (status == OB_OK)
        status = ob_journal_list(&journal_serial, &taken->journal, error);
    if (status == OB_OK)
        status = ob_code_list_all(&taken->code, error);
    return status == OB_OK
               ? ob_variables_find(&taken->code, &taken->contexts, &taken->novelties, &taken->regions, error)
               : status;
}

static ob_status send_changes(ob_error *error)
{
    if (!has_begun_sending)
        ob_contexts_watch();
    has_begun_sending = true;
    snapshot taken = {0};
    ob_status status = take_snapshot(&taken, error);
    if (status == OB_OK)
        status = ob_census_send_survivors(error);
    if (status == OB_OK)
        status = ob_outlet_send(OB_RECORD_COMMANDS, &taken.journal.early, error);
    if (status == OB_OK && !has_sent_devices && journal_serial > 0)
        has_sent_devices = (status = ob_census_send_devices(error)) == OB_OK;
    if (status == OB_OK)
        status = ob_memory_send(&taken.regions, error);
    if (status == OB_OK)
        status = ob_variables_send_code(&taken.novelties, error);
    if (status == OB_OK)
        status = ob_outlet_send(OB_RECORD_COMMANDS, &taken.journal.late, error);
    ob_variables_free_novelties(&taken.novelties);
    ob_code_list_free(&taken.code);
    if (status == OB_OK)
        status = ob_contents_send(&taken.regions, error);
    ob_buffer_free(&taken.regions);
    ob_buffer_free(&taken.journal.early.buffer);
    ob_buffer_free(&taken.journal.late.buffer);
    return status;
}

static ob_status copy_ahead(ob_error *error)
{
    ob_status status = send_changes(error);
    return status == OB_OK ? ob_outlet_send(OB_RECORD_END_OF_ROUND, &(ob_draft){0}, error) : status;
}

static ob_status finish(ob_error *error)
{
    static ob_status (*const steps[])(ob_error *) = {send_changes,
                                                     ob_memory_send_names,
                                                     ob_variables_send,
                                                     ob_mirrors_send,
                                                     ob_textures_send,
                                                     ob_user_objects_send,
                                                     ob_graph_allocations_send,
                                                     ob_graphs_send,
                                                     ob_graph_allocations_send_bytes,
                                                     ob_events_send,
                                                     ob_census_send};
    ob_status status = come_to_rest(LAST_PATIENCE, error);
    for (size_t i = 0; status == OB_OK && i < OB_COUNT(steps); i++)
        status = steps[i](error);
    return status == OB_OK ? ob_outlet_send(OB_RECORD_END, &(ob_draft){0}, error) : status;
}

/* ---- Orders ---- */

static void note_failure(const char *why)
{
    char text[sizeof ob_own_account->move_failure] = "";
    snprintf(text, sizeof text, "%.*s", (int)sizeof text - 1, why);
    if (strcmp(text, ob_own_account->move_failure) != 0 || ob_own_account->stops_at == 0)
        ob_log_with((ob_log_fields){.event = "not_moved"}, "session %" PRIu64 " stays: %s",
                    ob_worker_config_get()->session, text);
    memcpy(ob_own_account->move_failure, text, sizeof text);
    failed_at = ob_now();
    ob_own_account->mobility = OB_HAS_STANDBY;
    ob_own_account->moves_failed++;
}

static void answer(const ob_move_order *order, ob_status status, uint64_t detail, const ob_error *error)
{
    ob_move_notice code = status == OB_OK ? OB_MOVE_DONE : status == OB_AGAIN ? OB_MOVE_BUSY : OB_MOVE_FAILED;
    if (status != OB_OK && has_begun_sending && ob_contexts_have_changed())
        code = OB_MOVE_SPOILT;
    ob_outbox_send(
        (ob_notice){OB_NOTICE_MOVE, code, order->attempt, detail, status == OB_OK ? 0 : strlen(error->message)},
        error->message);
}

static void end_attempt(void)
{
    ob_outlet_close();
    ob_cached_adopt((ob_buffer){0});
    ob_contents_forget();
    ob_variables_forget();
    journal_serial = 0;
    has_begun_sending = has_sent_devices = false;
}

static void obey(const given_order *given)
{
    const ob_move_order *order = &given->order;
    ob_error error = {0};
    ob_status status;
    ob_driver_relax_mode();
    switch (given->what) {
    case OB_MOVE_BEGIN:
        end_attempt();
        ob_cached_adopt(given->holdings);
        answer(order, OB_OK, ob_outlet_open(terms.client, order), &error);
        break;
    case OB_MOVE_SETTLE:
        answer(order, come_to_rest(order->patience < LONGEST_PATIENCE ? order->patience : LONGEST_PATIENCE, &error), 0,
               &error);
        break;
    case OB_MOVE_START_OVER:
        end_attempt();
        break;
    case OB_MOVE_STAY:
        end_attempt();
        note_failure(order->text);
        break;
    default:
        status = given->what == OB_MOVE_COPY ? copy_ahead(&error) : finish(&error);
        answer(order, status, ob_outlet_take_count(), &error);
    }
    ob_driver.cuCtxSetCurrent(NULL);
}

static bool has_order(void *unused)
{
    (void)unused;
    return orders_taken != orders_given;
}

/* ---- Asking the client ---- */

static ob_status choose_yard(uint64_t *yard, ob_error *error)
{
    ob_buffer regions;
    ob_status status = list_regions(&regions, error);
    *yard = ob_placement_choose_yard(terms.window, (const ob_region *)regions.bytes, regions.size / sizeof(ob_region));
    ob_buffer_free(&regions);
    return status;
}

static void ask_to_move(void)
{
    ob_error error;
    uint64_t yard = 0;
    ob_status status = review(&error);
    if (status == OB_OK || status == OB_AGAIN)
        status = choose_yard(&yard, &error);
    if (status == OB_OK) {
        ob_own_account->mobility = OB_MOVING;
        ob_outbox_send((ob_notice){OB_NOTICE_MOVE, OB_MOVE_WANTED, ob_own_account->stops_at != 0, yard, 0}, NULL);
        return;
    }
    if (ob_own_account->stops_at == 0 || strcmp(error.message, ob_own_account->move_failure) != 0)
        ob_room_tell_user("the session cannot move: %s", error.message);
    note_failure(error.message);
}

static void *keep_watch(void *unused)
{
    uint32_t asks_seen = 0;
    for (int64_t reviewed_at = 0;;) {
        if (ob_doorbell_sleep(&ordered, has_order, unused, TICK)) {
            obey(&orders[orders_taken % OB_COUNT(orders)]);
            orders_taken++;
        }
        uint32_t asks = ob_own_account->moves_asked;
        bool must_go = ob_own_account->stops_at != 0 && ob_now() - failed_at >= RETRY_WHILE_STOPPING;
        bool is_settled = ob_own_account->mobility == OB_HAS_STANDBY;
        if (is_settled && (asks != asks_seen || must_go) && ob_own_account->cut_at == 0) {
            asks_seen = asks;
            ask_to_move();
        } else if (is_settled && ob_now() - reviewed_at >= REVIEW_INTERVAL) {
            review(&(ob_error){0});
            reviewed_at = ob_now();
        }
        if (ob_own_account->mobility == OB_MOVING) /* whoever asks meanwhile waits for this move */
            asks_seen = asks;
    }
    return NULL;
}

void ob_departure_prepare(ob_departure_terms given)
{
    terms = given;
}

CUresult ob_serve_obMoveOffer(void)
{
    static atomic_flag was_offered;
    if (atomic_flag_test_and_set(&was_offered))
        return CUDA_SUCCESS;
    signal(SIGTERM, SIG_IGN); /* Slurm sends it to every process, and the drain needs this one to move the session */
    ob_layout_start();
    ob_code_start();
    ob_textures_start();
    ob_graphs_start();
    ob_graph_allocations_start();
    ob_user_objects_start();
    ob_journal_start();
    atomic_compare_exchange_strong(&ob_own_account->mobility, &(uint32_t){OB_NO_STANDBY}, OB_HAS_STANDBY);
    if (!ob_thread_start("ob-move", keep_watch, NULL))
        ob_outbox_give_up("cannot start a thread; raise the server's limits on processes and memory");
    return CUDA_SUCCESS;
}

static _Noreturn void leave(const char *where)
{
    ob_own_account->mobility = OB_MOVED;
    ob_log_with((ob_log_fields){.event = "moved"}, "session %" PRIu64 " has moved to %s",
                ob_worker_config_get()->session, where);
    ob_link_shutdown(terms.client); /* or the client would wait for its last message to be acknowledged */
    ob_cache_finish();
    _exit(EXIT_SUCCESS);
}

ob_status ob_departure_receive(ob_link *link, uint32_t subject, size_t size)
{
    ob_move_order order;
    bool is_expected = ob_own_account->mobility == OB_MOVING && orders_given - orders_taken < OB_COUNT(orders);
    size_t most = sizeof order + (subject == OB_MOVE_BEGIN ? OB_MAX_HOLDINGS * sizeof(uint64_t) : 0);
    if (size < sizeof order || size > most || subject < OB_MOVE_BEGIN || subject > OB_MOVE_LEAVE ||
        (!is_expected && subject != OB_MOVE_TAKEN))
        ob_outbox_give_up("the client sent a malformed message about a move");
    ob_buffer holdings = {0};
    ob_status status = ob_link_read(link, &order, sizeof order);
    if (size > sizeof order && ob_buffer_extend(&holdings, size - sizeof order) == NULL)
        ob_outbox_give_up("the server is out of memory");
    if (status == OB_OK && holdings.size > 0)
        status = ob_link_read(link, holdings.bytes, holdings.size);
    if (status != OB_OK)
        return status;
    order.text[sizeof order.text - 1] = '\0';
    if (subject == OB_MOVE_LEAVE)
        leave(order.text);
    if (subject == OB_MOVE_TAKEN) {
        ob_outlet_note_taken(order.attempt);
        return OB_OK;
    }
    if (subject == OB_MOVE_STAY || subject == OB_MOVE_START_OVER)
        ob_outlet_cancel(order.attempt);
    orders[orders_given % OB_COUNT(orders)] = (given_order){subject, order, holdings};
    orders_given++;
    ob_doorbell_ring(&ordered);
    return OB_OK;
}
