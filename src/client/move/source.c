#include "client/move/source.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/fd.h"

#define FAREWELL_PATIENCE OB_SECOND
#define LOOK_AT_DESTINATION (2 * OB_MILLISECOND)

typedef struct ob_relayed_record {
    STAILQ_ENTRY(ob_relayed_record) entry;
    size_t size;
    uint8_t bytes[];
} record;

void ob_source_init(ob_source *from, ob_session *session)
{
    *from = (ob_source){.session = session, .lock = PTHREAD_MUTEX_INITIALIZER, .attempt = 1};
    STAILQ_INIT(&from->records);
}

ob_status ob_source_receive(ob_source *from, const ob_notice *notice)
{
    if (notice->size > OB_MOVE_MAX_RECORD || from->record_count > OB_MOVE_WINDOW)
        return OB_INVALID;
    record *body = malloc(sizeof *body + notice->size);
    if (body == NULL)
        return OB_NO_MEMORY;
    body->size = notice->size;
    ob_status status = body->size > 0 ? ob_link_read(from->session->connection.link, body->bytes, body->size) : OB_OK;
    pthread_mutex_lock(&from->lock);
    bool counts = status == OB_OK && notice->subject == from->attempt;
    if (counts && notice->code == OB_MOVE_RELAY) {
        STAILQ_INSERT_TAIL(&from->records, body, entry);
        from->record_count++;
        body = NULL;
    } else if (counts && from->answer == 0) {
        snprintf(from->reason, sizeof from->reason, "%.*s", (int)body->size, (const char *)body->bytes);
        from->detail = notice->detail;
        from->answer = notice->code;
    }
    pthread_mutex_unlock(&from->lock);
    free(body);
    ob_doorbell_ring(&from->heard);
    return status;
}

/* Passes the gate by. A link that has died is for the thread that reads to notice. */
static void tell(ob_source *from, ob_move_message what, ob_move_order order, ob_buffer more)
{
    ob_message_head head = {OB_MESSAGE_MOVE, what};
    order.attempt = from->attempt;
    ob_link *link = from->session->connection.link;
    ob_link_terms terms = {
        .deadline = OB_NO_DEADLINE, .urgent = what == OB_MOVE_LEAVE, .express = what == OB_MOVE_TAKEN};
    uint64_t number;
    struct iovec parts[] = {{&head, sizeof head}, {&order, sizeof order}, {more.bytes, more.size}};
    if (ob_link_submit(link, parts, more.size > 0 ? 3 : 2, terms, &number) == OB_OK &&
        what == OB_MOVE_LEAVE) /* the link's end could overtake it */
        ob_link_await_acknowledgement(link, number, ob_now() + FAREWELL_PATIENCE);
}

static record *take_record(ob_source *from)
{
    pthread_mutex_lock(&from->lock);
    record *first = STAILQ_FIRST(&from->records);
    if (first != NULL) {
        STAILQ_REMOVE_HEAD(&from->records, entry);
        from->record_count--;
    }
    pthread_mutex_unlock(&from->lock);
    return first;
}

static bool has_record(void *from)
{
    return ((ob_source *)from)->record_count > 0;
}

static bool has_news(void *from)
{
    return has_record(from) || ((ob_source *)from)->answer != 0;
}

static ob_status pass_on(ob_source *from, ob_destination *to, ob_error *error)
{
    ob_status status = OB_OK;
    for (record *next; status == OB_OK && (next = take_record(from)) != NULL; free(next)) {
        status = ob_destination_send(to, OB_MOVE_RECORD, next->bytes, next->size, error);
        tell(from, OB_MOVE_TAKEN, (ob_move_order){0}, (ob_buffer){0});
    }
    return status == OB_OK ? ob_destination_listen(to, error) : status;
}

/* A worker whose records are refused knows less of the reason than the one that refused them. */
static ob_status explain(ob_source *from, ob_destination *to, ob_error *error)
{
    if (from->answer == OB_MOVE_BUSY)
        return ob_error_set(error, OB_AGAIN, "%s", from->reason);
    if (from->answer == OB_MOVE_SPOILT) {
        to->is_spoilt = true;
        return ob_error_set(error, OB_INVALID, "%s", from->reason);
    }
    if (to->connection.link != NULL)
        ob_link_wait(to->connection.link, 100);
    ob_status status = ob_destination_listen(to, error);
    return status != OB_OK ? status : ob_error_set(error, OB_INVALID, "%s", from->reason);
}

ob_status ob_source_ask(ob_source *from, ob_move_message what, ob_move_order order, ob_destination *to, ob_error *error)
{
    bool sends = what == OB_MOVE_COPY || what == OB_MOVE_FINISH;
    from->answer = 0;
    to->reached = 0;
    tell(from, what, order, what == OB_MOVE_BEGIN ? to->holdings : (ob_buffer){0});
    for (;;) {
        uint32_t answer = from->answer; /* first: the records for a file come before it */
        ob_status status = pass_on(from, to, error);
        if (status != OB_OK)
            return status;
        if (answer == OB_MOVE_DONE && (!sends || to->reached > 0 || to->file != NULL))
            return OB_OK;
        if (answer != 0 && answer != OB_MOVE_DONE)
            return explain(from, to, error);
        if (ob_session_has_ended(from->session))
            return ob_error_set(error, OB_CLOSED, "the session has ended");
        ob_doorbell_sleep(&from->heard, answer == 0 ? has_news : has_record, from, LOOK_AT_DESTINATION);
    }
}

void ob_source_conclude(ob_source *from, ob_move_message what, const char *text)
{
    ob_move_order order = {0};
    snprintf(order.text, sizeof order.text, "%.*s", (int)sizeof order.text - 1, text);
    tell(from, what, order, (ob_buffer){0});
    pthread_mutex_lock(&from->lock);
    from->attempt++;
    pthread_mutex_unlock(&from->lock);
    for (record *next; (next = take_record(from)) != NULL;)
        free(next);
}
