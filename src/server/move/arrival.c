#include "server/move/arrival.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "protocol/release.h"
#include "server/core/outbox.h"
#include "server/core/worker_config.h"
#include "server/handover/cached.h"
#include "server/handover/feed.h"
#include "server/move/census.h"
#include "server/move/events.h"
#include "server/move/graph_allocations.h"
#include "server/move/graphs.h"
#include "server/move/journal.h"
#include "server/move/memory.h"
#include "server/move/mirrors.h"
#include "server/move/textures.h"
#include "server/move/user_objects.h"
#include "server/move/variables.h"
#include "server/placement/managed_placement.h"
#include "server/placement/placement.h"

/* Longer than the client waits for us, so it has gone on where it was. */
#define LONGEST_CUT (15 * OB_SECOND)

enum { POLL_MILLISECONDS = 200 };

static bool uses_cache, is_whole;

static void end_round(ob_reader *record)
{
    (void)record;
    ob_memory_await_writes();
    ob_outbox_send((ob_notice){.type = OB_NOTICE_MOVE, .code = OB_MOVE_REACHED}, NULL);
}

static void end(ob_reader *record)
{
    is_whole = true;
    ob_user_objects_end_arrival();
    ob_graph_allocations_end_arrival();
    ob_managed_placement_end();
    ob_placement_end();
    ob_cached_close();
    ob_variables_forget();
    end_round(record);
}

static void (*const takers[OB_RECORD_KINDS])(ob_reader *) = {
    [OB_RECORD_COMMANDS] = ob_journal_take,
    [OB_RECORD_CODE] = ob_variables_take_code,
    [OB_RECORD_DEVICES] = ob_census_take_devices,
    [OB_RECORD_SURVIVORS] = ob_census_take_survivors,
    [OB_RECORD_NEEDED] = ob_census_take_needed,
    [OB_RECORD_COUNTERS] = ob_census_take_counters,
    [OB_RECORD_LAYOUT] = ob_memory_take,
    [OB_RECORD_NAMES] = ob_memory_take_names,
    [OB_RECORD_BYTES] = ob_memory_take_bytes,
    [OB_RECORD_UPLOADED_BYTES] = ob_memory_take_uploaded_bytes,
    [OB_RECORD_ZEROS] = ob_memory_take_zeros,
    [OB_RECORD_MIRROR] = ob_mirrors_take,
    [OB_RECORD_MIRROR_BYTES] = ob_mirrors_take_bytes,
    [OB_RECORD_REPLICA] = ob_mirrors_take_exchange,
    [OB_RECORD_ARRAY] = ob_textures_take_array,
    [OB_RECORD_TEXTURES] = ob_textures_take,
    [OB_RECORD_VARIABLES] = ob_variables_take,
    [OB_RECORD_USER_OBJECTS] = ob_user_objects_take,
    [OB_RECORD_GRAPH] = ob_graphs_take_graph,
    [OB_RECORD_EXEC] = ob_graphs_take_exec,
    [OB_RECORD_GRAPH_ALLOCATIONS] = ob_graph_allocations_take,
    [OB_RECORD_GRAPH_BYTES] = ob_graph_allocations_take_bytes,
    [OB_RECORD_EVENTS] = ob_events_take,
    [OB_RECORD_END_OF_ROUND] = end_round,
    [OB_RECORD_END] = end,
};

static void look_up_last_piece(ob_buffer *body, size_t part_size)
{
    ob_cached_piece piece;
    if (part_size < sizeof piece)
        ob_arrival_refuse();
    body->size -= sizeof piece;
    memcpy(&piece, body->bytes + body->size, sizeof piece);
    ob_cached_read(&piece, body);
}

static ob_status take_record(ob_link *link, size_t size, ob_buffer *body)
{
    ob_record_head head;
    if (size < sizeof head || size > OB_MOVE_MAX_RECORD || body->size > OB_MAX_COMMAND || is_whole)
        ob_arrival_refuse();
    size -= sizeof head;
    ob_status status = ob_link_read(link, &head, sizeof head);
    uint8_t *part = ob_buffer_extend(body, size + OB_WORD);
    if (part == NULL)
        ob_outbox_give_up("the server is out of memory");
    body->size -= OB_WORD;
    if (status == OB_OK && size > 0)
        status = ob_link_read(link, part, size);
    if (status == OB_OK && head.refers)
        look_up_last_piece(body, size);
    if (status != OB_OK || head.continues)
        return status;
    if (head.kind >= OB_RECORD_KINDS || takers[head.kind] == NULL)
        ob_arrival_refuse();
    ob_reader record = ob_reader_over(body->bytes, body->size);
    takers[head.kind](&record);
    if (!ob_reader_finished(&record))
        ob_arrival_refuse();
    body->size = 0;
    return OB_OK;
}

static ob_status receive_head(ob_link *link, ob_message_head *head, size_t *size)
{
    ob_status status;
    while ((status = ob_link_poll(link, size)) == OB_AGAIN) {
        int64_t cut_at = ob_own_account->cut_at;
        if (cut_at != 0 && ob_now() - cut_at > LONGEST_CUT)
            ob_outbox_give_up("its client was cut off while it arrived");
        ob_link_wait(link, POLL_MILLISECONDS);
    }
    if (status != OB_OK)
        return status;
    if (*size < sizeof *head || ob_link_read(link, head, sizeof *head) != OB_OK || head->type != OB_MESSAGE_MOVE)
        ob_arrival_refuse();
    *size -= sizeof *head;
    return OB_OK;
}

void ob_arrival_prepare(const ob_move_arrival *arrival)
{
    ob_own_account->mobility = OB_ARRIVING;
    if (arrival->signature != ob_signatures[OB_OP_obMoveOffer])
        ob_outbox_give_up("it has Outboard " OB_VERSION_STRING ", which moves sessions in another way");
    uses_cache = arrival->uses_cache != 0;
    ob_placement_begin(arrival->open.window, arrival->yard);
}

ob_status ob_arrival_run(ob_link *client)
{
    ob_serve_obMoveOffer();
    if (uses_cache)
        ob_cached_open();
    ob_outbox_send((ob_notice){OB_NOTICE_MOVE, OB_MOVE_READY, ob_release_own(), 0, sizeof ob_signatures},
                   ob_signatures);
    ob_link *feed = NULL;
    ob_buffer body = {0};
    ob_message_head head = {0};
    ob_status status = OB_OK;
    while (status == OB_OK && head.subject != OB_MOVE_COMMIT) {
        ob_link *link = feed != NULL && !is_whole ? feed : client;
        size_t size;
        if ((status = receive_head(link, &head, &size)) == OB_OK && head.subject == OB_MOVE_RECORD)
            status = take_record(link, size, &body);
        if (status != OB_OK && link == feed)
            ob_outbox_give_up("the connection between the servers dropped");
        if (status != OB_OK || head.subject == OB_MOVE_RECORD)
            continue;
        bool goes_direct = head.subject == OB_MOVE_DIRECT && feed == NULL;
        if (size > 0 || !(goes_direct || (head.subject == OB_MOVE_COMMIT && is_whole)))
            ob_arrival_refuse();
        if (goes_direct && (feed = ob_feed_await()) == NULL)
            ob_outbox_give_up("the other server did not connect");
    }
    ob_buffer_free(&body);
    if (status != OB_OK)
        return status;
    ob_feed_close();
    ob_driver.cuCtxSetCurrent(NULL);
    ob_own_account->mobility = OB_HAS_STANDBY;
    ob_log_with((ob_log_fields){.event = "arrived"}, "session %" PRIu64 " has arrived from another server",
                ob_worker_config_get()->session);
    return OB_OK;
}
