/* The way of parcels' bytes to the worker: how fast it is, and sending them at that pace. */
#pragma once

#include "client/session/session.h"
#include "link/pacer.h"
#include "protocol/cuda/parcel.h"

typedef struct ob_uplink {
    ob_session *session;
    pthread_mutex_t viewing;
    ob_link_view view;
    ob_pacer pacer;
} ob_uplink;

/* As their namesakes in link_meter.h. Any thread may call these. */
double ob_uplink_rate(ob_uplink *uplink);
size_t ob_uplink_claim_timing(ob_uplink *uplink, size_t size);

/* Reads the body of a notice that has the worker's meter. */
ob_status ob_uplink_take_meter(ob_uplink *uplink, const ob_notice *notice);

/* A message with no body after it. */
void ob_uplink_send(ob_uplink *uplink, ob_parcel_message what, const void *bytes, size_t size);

/* The rest are for one thread, since nothing may come between a label and its body. */

/* Sends as many of the `claimed` bytes as a timing needs. */
void ob_uplink_send_probe(ob_uplink *uplink, const uint8_t *bytes, size_t claimed);

/* Lends the bytes until the worker has the parcel. In the `background`, other messages never wait long behind them. */
void ob_uplink_send_body(ob_uplink *uplink, const ob_parcel_label *label, const uint8_t *bytes, size_t size,
                         bool background);
