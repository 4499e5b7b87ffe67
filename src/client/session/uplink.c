#include "client/session/uplink.h"

#include "base/fd.h"

enum { SLICES_IN_FLIGHT = 8, COMMANDS_SEQUENCE = 0, BACKGROUND_SEQUENCE };

double ob_uplink_rate(ob_uplink *uplink)
{
    pthread_mutex_lock(&uplink->viewing);
    double rate = ob_link_view_rate(&uplink->view);
    pthread_mutex_unlock(&uplink->viewing);
    return rate;
}

size_t ob_uplink_claim_timing(ob_uplink *uplink, size_t size)
{
    pthread_mutex_lock(&uplink->viewing);
    size_t timed = ob_link_view_claim_timing(&uplink->view, size, ob_now());
    pthread_mutex_unlock(&uplink->viewing);
    return timed;
}

bool ob_uplink_claim_trial(ob_uplink *uplink, size_t size, size_t total)
{
    pthread_mutex_lock(&uplink->viewing);
    bool is_trial = ob_link_view_claim_trial(&uplink->view, size, total, ob_now());
    pthread_mutex_unlock(&uplink->viewing);
    return is_trial;
}

ob_status ob_uplink_take_meter(ob_uplink *uplink, const ob_notice *notice)
{
    ob_link_meter meter;
    if (notice->size != sizeof meter)
        return OB_INVALID;
    ob_status status = ob_link_read(uplink->session->connection.link, &meter, sizeof meter);
    if (status != OB_OK)
        return status;
    pthread_mutex_lock(&uplink->viewing);
    ob_link_view_update(&uplink->view, &meter, ob_now());
    pthread_mutex_unlock(&uplink->viewing);
    return OB_OK;
}

/* Parcels must arrive in order, so the sequence changes only when none is on its way. That of the commands is the usual
 * one, because a label that overtook their bulk bytes would have those timed as its body. */
void ob_uplink_choose_sequence(ob_uplink *uplink, bool background)
{
    uint8_t wanted = background ? BACKGROUND_SEQUENCE : COMMANDS_SEQUENCE;
    ob_link *link = uplink->session->connection.link;
    if (wanted == uplink->sequence)
        return;
    if (background)
        ob_link_await_acknowledgement(link, uplink->last_message, OB_NO_DEADLINE);
    if (ob_link_acknowledged(link) >= uplink->last_message)
        uplink->sequence = wanted;
}

static void submit(ob_uplink *uplink, ob_parcel_message what, const void *bytes, size_t size, ob_link_terms terms)
{
    terms.sequence = uplink->sequence;
    if (!ob_session_has_ended(uplink->session))
        ob_session_submit(uplink->session, (ob_message_head){OB_MESSAGE_PARCEL, what}, bytes, size, terms,
                          &uplink->last_message);
}

void ob_uplink_send(ob_uplink *uplink, ob_parcel_message what, const void *bytes, size_t size)
{
    submit(uplink, what, bytes, size, (ob_link_terms){0});
}

static void note_sending(ob_uplink *uplink, size_t size)
{
    pthread_mutex_lock(&uplink->viewing);
    ob_link_view_note_sending(&uplink->view, size, ob_now());
    pthread_mutex_unlock(&uplink->viewing);
}

void ob_uplink_send_probe(ob_uplink *uplink, const uint8_t *bytes, size_t claimed)
{
    pthread_mutex_lock(&uplink->viewing);
    size_t size = ob_link_view_allow_probe(&uplink->view, claimed, ob_now());
    pthread_mutex_unlock(&uplink->viewing);
    if (size == 0)
        return;
    note_sending(uplink, size);
    ob_uplink_send(uplink, OB_PARCEL_PROBE, NULL, 0);
    ob_uplink_send(uplink, OB_PARCEL_BODY, bytes, size);
}

void ob_uplink_send_body(ob_uplink *uplink, const ob_parcel_label *label, const uint8_t *bytes, size_t size,
                         bool background)
{
    int64_t queue = background ? OB_SHORT_QUEUE : OB_LONG_QUEUE;
    for (size_t done = 0, slice; done < size; done += slice) {
        ob_pacer_await_room(&uplink->pacer, uplink->session->connection.link, queue);
        if (done == 0) {
            note_sending(uplink, size);
            ob_uplink_send(uplink, OB_PARCEL_LABEL, label, sizeof *label);
        }
        slice = ob_min(size - done, background ? ob_pacer_limit(&uplink->pacer, queue) / SLICES_IN_FLIGHT : size);
        int64_t now = ob_now();
        submit(uplink, done + slice < size ? OB_PARCEL_SLICE : OB_PARCEL_BODY, bytes + done, slice,
               (ob_link_terms){.loan = OB_LINK_LENT, .urgent = true});
        ob_pacer_note_sent(&uplink->pacer, uplink->last_message, slice, now);
    }
}
