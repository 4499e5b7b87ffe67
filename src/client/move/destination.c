#include "client/move/destination.h"

#include "base/clock.h"
#include "base/fd.h"
#include "job/dial.h"
#include "link/core/resolve.h"
#include "protocol/cuda/parcel.h"
#include "protocol/release.h"

/* The program may be waiting, and has a server that works. */
#define LONGEST_CUT (5 * OB_SECOND)
#define LOOKUP_PATIENCE OB_SECOND
#define GREETING_PATIENCE (30 * OB_SECOND)

enum { POLL_MILLISECONDS = 100 };

static ob_status refuse(const ob_destination *to, ob_error *error)
{
    return ob_error_set(error, OB_INVALID, "the server at %s sent a malformed reply", to->connection.server);
}

static ob_status take_signatures(ob_destination *to, const ob_notice *notice)
{
    uint64_t signatures[OB_OP_COUNT] = {0};
    size_t size = ob_min(notice->size, sizeof signatures);
    ob_status status = ob_link_read(to->connection.link, signatures, size);
    ob_operations_compare(&to->operations, &(ob_signature_list){(uint32_t)notice->subject, OB_OP_COUNT}, signatures);
    return status;
}

static ob_status take_holdings(ob_destination *to, const ob_notice *notice)
{
    size_t size = ob_min(notice->size / sizeof(uint64_t), OB_MAX_HOLDINGS) * sizeof(uint64_t);
    to->holdings.size = 0;
    bool has_room = size > 0 && ob_buffer_extend(&to->holdings, size) != NULL;
    return has_room ? ob_link_read(to->connection.link, to->holdings.bytes, size) : OB_OK;
}

/* Each message of a worker that arrives is one notice, but for what it prints while it waits for room. */
static ob_status take_message(ob_destination *to, size_t size, ob_error *error)
{
    ob_link *link = to->connection.link;
    ob_notice notice;
    if (size < sizeof notice || ob_link_read(link, &notice, sizeof notice) != OB_OK ||
        notice.size > size - sizeof notice)
        return refuse(to, error);
    char reason[400] = "";
    if (notice.type == OB_NOTICE_FATAL) {
        ob_link_read(link, reason, ob_min(notice.size, sizeof reason - 1));
        return ob_error_set(error, OB_CLOSED, "the server at %s could not take it: %s", to->connection.server, reason);
    }
    uint32_t code = notice.type == OB_NOTICE_MOVE ? notice.code : 0;
    if ((code == OB_MOVE_READY && take_signatures(to, &notice) != OB_OK) ||
        (code == OB_MOVE_HOLDINGS && take_holdings(to, &notice) != OB_OK))
        return refuse(to, error);
    to->reached += code == OB_MOVE_READY || code == OB_MOVE_REACHED;
    to->is_spoilt |= code == OB_MOVE_SPOILT;
    ob_link_skip_rest(link);
    return OB_OK;
}

ob_status ob_destination_listen(ob_destination *to, ob_error *error)
{
    ob_link *link = to->connection.link;
    if (link == NULL)
        return OB_OK;
    size_t size;
    ob_status status;
    while ((status = ob_link_poll(link, &size)) == OB_OK)
        if ((status = take_message(to, size, error)) != OB_OK)
            return status;
    if (ob_link_measure(link).is_connected)
        to->connected_at = ob_now();
    if (status == OB_AGAIN && ob_now() - to->connected_at < LONGEST_CUT)
        return OB_OK;
    return ob_error_set(error, OB_CLOSED, "lost the server at %s (%s)", to->connection.server,
                        status == OB_AGAIN ? "the connection dropped" : ob_link_failure(link));
}

ob_status ob_destination_send(ob_destination *to, ob_move_message what, const void *body, size_t size, ob_error *error)
{
    if (to->file != NULL)
        return what == OB_MOVE_RECORD ? ob_vault_add(to->file, body, size, error) : OB_OK;
    ob_message_head head = {OB_MESSAGE_MOVE, what};
    struct iovec parts[] = {{&head, sizeof head}, {(void *)body, size}};
    for (;;) {
        ob_link_terms terms = {.deadline = ob_now() + POLL_MILLISECONDS * OB_MILLISECOND};
        if (ob_link_submit(to->connection.link, parts, size > 0 ? 2 : 1, terms, NULL) == OB_OK)
            return OB_OK;
        ob_status status = ob_destination_listen(to, error);
        if (status != OB_OK)
            return status;
    }
}

static ob_status await_notice(ob_destination *to, int64_t deadline, ob_error *error)
{
    ob_status status;
    while ((status = ob_destination_listen(to, error)) == OB_OK && to->reached == 0) {
        if (ob_now() > deadline)
            return ob_error_set(error, OB_TIMED_OUT, "the server at %s does not answer", to->connection.server);
        ob_link_wait(to->connection.link, POLL_MILLISECONDS);
    }
    to->reached = 0;
    return status;
}

/* A worker looks up no name for its client. More servers listen on IPv4 alone than on IPv6 alone. */
static ob_address in_numbers(const ob_address *server)
{
    ob_address numeric = {.port = server->port, .scheme = server->scheme};
    struct addrinfo *all;
    if (ob_resolve(server, ob_now() + LOOKUP_PATIENCE, &all, &(ob_error){0}) != OB_OK)
        return numeric;
    const struct addrinfo *best = all;
    while (best->ai_family != AF_INET && best->ai_next != NULL)
        best = best->ai_next;
    getnameinfo(best->ai_addr, best->ai_addrlen, numeric.host, sizeof numeric.host, NULL, 0, NI_NUMERICHOST);
    freeaddrinfo(all);
    return numeric;
}

ob_status ob_destination_open(ob_destination *to, const ob_address *server, const ob_key *key, ob_window window,
                              uint64_t yard, bool uses_cache, ob_error *error)
{
    ob_link *link;
    ob_pass pass;
    *to = (ob_destination){0};
    ob_status status = ob_dial_standby(OB_REQUEST_CUDA, server, key, &link, &pass, error);
    if (status != OB_OK || (status = ob_job_adopt(link, &pass, &to->connection, error)) != OB_OK)
        return status;
    to->connected_at = ob_now();
    if (server->scheme == OB_SCHEME_TCP && ob_feed_secret(&pass.secret, &to->route.secret))
        to->route.server = in_numbers(server);
    ob_move_arrival arrival = {ob_signatures[OB_OP_obMoveOffer], {ob_essential_signature(), window}, yard, uses_cache};
    if ((status = ob_destination_send(to, OB_MOVE_ARRIVE, &arrival, sizeof arrival, error)) == OB_OK)
        status = await_notice(to, ob_now() + GREETING_PATIENCE, error);
    if (status != OB_OK)
        ob_destination_close(to);
    return status;
}

ob_status ob_destination_open_file(ob_destination *to, ob_error *error)
{
    *to = (ob_destination){0};
    return ob_vault_open(&to->file, error);
}

ob_status ob_destination_pour(const ob_destination *from, ob_destination *to, ob_error *error)
{
    const void *record;
    size_t size;
    ob_status status;
    for (ob_vault_cursor cursor = {0}; (status = ob_vault_read(from->file, &cursor, &record, &size, error)) == OB_OK;)
        if ((status = ob_destination_send(to, OB_MOVE_RECORD, record, size, error)) != OB_OK)
            return status;
    return status == OB_AGAIN ? await_notice(to, INT64_MAX, error) : status;
}

void ob_destination_close(ob_destination *to)
{
    ob_vault_close(to->file);
    ob_buffer_free(&to->holdings);
    if (to->connection.link != NULL)
        ob_job_leave(&to->connection);
    explicit_bzero(to, sizeof *to);
}
