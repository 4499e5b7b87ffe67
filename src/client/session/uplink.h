/* The way of parcels' bytes to the worker: how fast it is, and sending them at that pace. */
#pragma once

#include "client/session/session.h"
#include "link/pacer.h"
#include "protocol/cuda/parcel.h"

typedef struct ob_uplink {
    ob_session *session;
    pthread_mutex_t viewing;
    ob_link_view view;

    /* The sending thread's own. */
    ob_pacer pacer;
    uint8_t sequence;
    uint64_t last_message;
} ob_uplink;

/* As their namesakes in link_meter.h. Any thread may call these. */
double ob_uplink_rate(ob_uplink *uplink);
size_t ob_uplink_claim_timing(ob_uplink *uplink, size_t size);
bool ob_uplink_claim_trial(ob_uplink *uplink, size_t size, size_t total);

/* Reads the body of a notice that has the worker's meter. */
ob_status ob_uplink_take_meter(ob_uplink *uplink, const ob_notice *notice);

/* The rest are for one thread, since nothing may come between a label and its body. */

/* Call before each parcel. Commands then need not wait for the bytes of one in the `background`. */
void ob_uplink_choose_sequence(ob_uplink *uplink, bool background);

/* A message with no body after it. */
void ob_uplink_send(ob_uplink *uplink, ob_parcel_message what, const void *bytes, size_t size);

/* Sends as many of the `claimed` bytes as a timing needs. */
void ob_uplink_send_probe(ob_uplink *uplink, const uint8_t *bytes, size_t claimed);

/* Lends the bytes until the worker has the parcel. In the `background`, other messages never wait long behind them. */
void ob_uplink_send_body(ob_uplink *uplink, const ob_parcel_label *label, const uint8_t *bytes, size_t size,
                         bool background);
