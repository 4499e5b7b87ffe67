#include "server/handover/outlet.h"

#include <arpa/inet.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "link/dial.h"
#include "link/engine.h"
#include "server/core/worker_config.h"
#include "server/handover/cached.h"

#define DIAL_PATIENCE (2 * OB_SECOND)
#define TIME_TO_GIVE_UP (100 * OB_MILLISECOND)
#define LOOK_FOR_AN_END (100 * OB_MILLISECOND)

_Static_assert(OB_MOVE_PIECE == OB_CONTENT_PIECE, "an image is cut as the client cuts it");

/* The program's notices do not wait for records in a sequence of their own. */
enum { NOTICES_SEQUENCE = 0, RECORDS_SEQUENCE = 7 };

static ob_link *client_link, *direct;
static uint8_t sequence;
static _Atomic uint64_t current_attempt, cancelled_attempt, sent_bytes;
static _Atomic unsigned untaken;
static ob_doorbell taken;

static bool is_numeric(const char *host)
{
    struct in6_addr parsed;
    return inet_pton(AF_INET, host, &parsed) == 1 || inet_pton(AF_INET6, host, &parsed) == 1;
}

/* The client picks the address. So no name is looked up, the greeting has no byte of its choice, and every failure
 * looks the same to it and takes as long. */
static ob_link *dial(ob_move_route route)
{
    route.server.host[sizeof route.server.host - 1] = '\0';
    if (ob_worker_config_get()->never_dials || route.server.scheme != OB_SCHEME_TCP || !is_numeric(route.server.host))
        return NULL;
    int64_t deadline = ob_now() + DIAL_PATIENCE;
    ob_link_settings settings = {.bulk_lanes = OB_NO_BULK_LANES, .grace = OB_SECOND};
    ob_dialing dialing = {.server = &route.server,
                          .settings = &settings,
                          .key = &route.secret,
                          .key_origin = "the route",
                          .request = OB_REQUEST_FEED,
                          .deadline = deadline - TIME_TO_GIVE_UP};
    ob_link *link;
    if (ob_feed_name(&route.secret, &dialing.session) && ob_dialing_open_link(&dialing, &link, NULL) == OB_OK)
        return link;
    for (int64_t left; (left = deadline - ob_now()) > 0;)
        usleep((useconds_t)(left / OB_MICROSECOND));
    return NULL;
}

bool ob_outlet_open(ob_link *client, const ob_move_order *begin)
{
    ob_outlet_close();
    client_link = client;
    sequence = begin->is_for_file ? NOTICES_SEQUENCE : RECORDS_SEQUENCE;
    current_attempt = begin->attempt;
    untaken = 0;
    sent_bytes = 0;
    direct = dial(begin->route);
    return direct != NULL;
}

void ob_outlet_close(void)
{
    ob_link_close(direct);
    direct = NULL;
}

void ob_outlet_note_taken(uint64_t attempt)
{
    if (attempt == current_attempt && untaken > 0)
        untaken--;
    ob_doorbell_ring(&taken);
}

void ob_outlet_cancel(uint64_t attempt)
{
    cancelled_attempt = attempt;
}

ob_status ob_outlet_check(ob_error *error)
{
    return cancelled_attempt != current_attempt ? OB_OK : ob_error_set(error, OB_CLOSED, "the client gave up");
}

static bool take_place(void *unused)
{
    (void)unused;
    unsigned count = untaken;
    while (count < OB_MOVE_WINDOW && !atomic_compare_exchange_weak(&untaken, &count, count + 1))
        continue;
    return count < OB_MOVE_WINDOW;
}

static ob_status send_parts(ob_record_head head, struct iovec first, struct iovec second, ob_error *error)
{
    size_t size = sizeof head + first.iov_len + second.iov_len;
    ob_notice notice = {.type = OB_NOTICE_MOVE, .code = OB_MOVE_RELAY, .subject = current_attempt, .size = size};
    ob_message_head message = {OB_MESSAGE_MOVE, OB_MOVE_RECORD};
    struct iovec parts[4] = {direct != NULL ? (struct iovec){&message, sizeof message}
                                            : (struct iovec){&notice, sizeof notice},
                             {&head, sizeof head}};
    size_t count = 2;
    if (first.iov_len > 0)
        parts[count++] = first;
    if (second.iov_len > 0)
        parts[count++] = second;
    bool has_place = direct != NULL;
    while (ob_outlet_check(error) == OB_OK) {
        if (!has_place && !(has_place = ob_doorbell_sleep(&taken, take_place, NULL, LOOK_FOR_AN_END)))
            continue;
        ob_link_terms terms = {.deadline = ob_now() + LOOK_FOR_AN_END, .sequence = sequence};
        ob_status status = ob_link_submit(direct != NULL ? direct : client_link, parts, count, terms, NULL);
        if (status == OB_OK) {
            sent_bytes += size;
            return OB_OK;
        }
        if (status != OB_AGAIN)
            return ob_error_set(error, OB_CLOSED, "the connection between the servers dropped");
    }
    return OB_CLOSED;
}

static ob_status send_or_refer(ob_record_head head, struct iovec first, struct iovec second, bool may_be_cached,
                               ob_error *error)
{
    ob_cached_piece cached;
    head.refers = may_be_cached && ob_cached_find(second.iov_base, second.iov_len, &cached);
    return send_parts(head, first, head.refers ? (struct iovec){&cached, sizeof cached} : second, error);
}

ob_status ob_outlet_send_start(ob_record_kind kind, const void *bytes, size_t size, bool may_be_cached, ob_error *error)
{
    ob_status status = OB_OK;
    for (size_t done = 0; status == OB_OK && done < size; done += OB_MOVE_PIECE) {
        struct iovec part = {(uint8_t *)bytes + done, ob_min(size - done, OB_MOVE_PIECE)};
        status = send_or_refer((ob_record_head){.kind = kind, .continues = true}, (struct iovec){0}, part,
                               may_be_cached, error);
    }
    return status;
}

ob_status ob_outlet_send(ob_record_kind kind, ob_draft *draft, ob_error *error)
{
    const ob_buffer *body = &draft->buffer;
    size_t last = ob_min(body->size, OB_MOVE_PIECE);
    ob_status status = draft->has_failed ? ob_error_set(error, OB_NO_MEMORY, "the server is out of memory")
                                         : ob_outlet_send_start(kind, body->bytes, body->size - last, false, error);
    if (status == OB_OK)
        status = send_parts((ob_record_head){.kind = kind}, (struct iovec){0},
                            (struct iovec){last > 0 ? body->bytes + body->size - last : NULL, last}, error);
    ob_buffer_free(&draft->buffer);
    *draft = (ob_draft){0};
    return status;
}

ob_status ob_outlet_send_piece(ob_record_kind kind, uint64_t address, const void *bytes, size_t size, ob_error *error)
{
    return send_or_refer((ob_record_head){.kind = kind}, (struct iovec){&address, sizeof address},
                         (struct iovec){(void *)bytes, size}, kind == OB_RECORD_UPLOADED_BYTES, error);
}

uint64_t ob_outlet_take_count(void)
{
    return atomic_exchange(&sent_bytes, 0);
}
