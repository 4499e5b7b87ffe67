#include "client/session/relink.h"

#include "client/session/parcel.h"
#include "client/session/session.h"

static bool is_open(void *gate)
{
    return !((ob_gate *)gate)->is_closed;
}

/* This counts and then looks; closing does the reverse. So no message slips past a gate that is closing. */
void ob_gate_enter(ob_gate *gate)
{
    for (gate->passing++; gate->is_closed; gate->passing++) {
        gate->passing--;
        ob_doorbell_sleep(&gate->opened, is_open, gate, -1);
    }
}

void ob_gate_leave(ob_gate *gate)
{
    gate->passing--;
}

bool ob_relink_is_drained(ob_session *session)
{
    ob_ring *ring = &session->ring;
    if (ring->overflow.size > 0 || ring->tail != ring->head || !ob_parcels_are_taken(session->parcels))
        return false;
    for (uint32_t id = 0; ob_thread_with_id(id) != NULL; id++)
        if (ob_thread_with_id(id)->waiting == session)
            return false;
    return true;
}

bool ob_relink_try_to_close(ob_session *session)
{
    session->gate.is_closed = true;
    if (session->gate.passing == 0)
        return true;
    ob_relink_open(session);
    return false;
}

void ob_relink_open(ob_session *session)
{
    session->gate.is_closed = false;
    ob_doorbell_ring(&session->gate.opened);
}

void ob_relink_exchange(ob_session *session, ob_job_connection *other)
{
    ob_link *old = session->connection.link;
    ob_inbox_prepare_link(session, other->link);
    ob_job_report_cuts(other);
    pthread_mutex_lock(&session->ring.shipping);
    session->ring.sent_bytes = 0;
    session->ring.credited_bytes = 0;
    session->connection.link = other->link;
    memcpy(session->connection.server, other->server, sizeof other->server);
    pthread_mutex_unlock(&session->ring.shipping);
    other->link = old;
    ob_parcels_forget_server(session->parcels);
}
