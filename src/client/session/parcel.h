/* Sending large pieces as parcels: by digest if the server has them, else compressed if that wins. See
 * docs/internals/cache.md. The calling thread only copies a piece; helper threads do the rest. */
#pragma once

#include "client/session/session.h"

typedef struct ob_parcel_plan {
    const uint8_t *bytes;
    size_t size;  /* at most OB_CONTENT_PIECE */
    size_t total; /* of all the pieces */
    bool cached;
    size_t timed; /* bytes that must cross the link, to measure it */
} ob_parcel_plan;

typedef struct ob_parcels ob_parcels;

/* Null when out of memory. */
ob_parcels *ob_parcels_create(ob_session *session);

/* Asks what the server holds, without waiting for the answer. Call once the driver has started: until then the child of
 * a fork may start afresh, which nothing here can. */
void ob_parcels_start(ob_parcels *all);

/* The caller of these holds the client's lock. */

/* Waits, without the lock, for room for a parcel. False if the worker has stopped taking them: it may be stuck behind
 * work that waits for the program, which an asynchronous copy must then not hold up. */
bool ob_parcels_are_moving(ob_parcels *all);

/* Whether a piece of an upload of `total` bytes gains by being a parcel. If so, it must be sent as one. */
bool ob_parcel_plan_upload(ob_parcels *all, const uint8_t *bytes, size_t size, size_t total, ob_parcel_plan *plan);
ob_parcel_plan ob_parcel_plan_image(ob_parcels *all, const uint8_t *bytes, size_t size, size_t total);

/* Call after posting the command that takes the parcel, and before any pause; this pauses. The bytes
 * are free on return. */
CUresult ob_parcel_send(ob_parcels *all, const ob_parcel_plan *plan);

ob_status ob_parcel_receive(ob_session *session, const ob_notice *notice);
