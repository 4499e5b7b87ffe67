/* A TCP relay on loopback that mistreats connections on demand. Before an rdma:// address it carries the sockets,
 * and has the RDMA connections stalled and cut with them. */
#pragma once

#include "link/core/address.h"

typedef struct relay relay;

typedef struct relay_counts {
    unsigned cuts; /* made by `relay_cut_randomly` */
    unsigned in_handshake, of_main_lane, of_bulk_lane;
    unsigned towards_client, towards_server;
    unsigned sightings; /* of the text given to `relay_look_for` */
} relay_counts;

relay *relay_start(const ob_address *target, ob_address *own);
void relay_stop(relay *self);
relay_counts relay_count(relay *self);

/* Cuts each connection after a seeded number of bytes in one direction, until it has made `cuts` cuts. */
void relay_cut_randomly(relay *self, uint64_t seed, unsigned cuts);

/* Cuts every connection now. */
void relay_cut(relay *self);

/* While stalled, nothing crosses. A connection that has been stalled never recovers, as behind a NAT that forgot it. */
void relay_stall(relay *self, bool stalled);

/* While held, nothing crosses on the bulk lanes. */
void relay_hold_bulk_lanes(relay *self, bool held);

/* Changes one of the next bytes. */
void relay_damage(relay *self);

void relay_look_for(relay *self, const char *text);
