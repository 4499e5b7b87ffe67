/* Keeps a sender's long messages from piling up in buffers along the path, where they would delay its short ones and
 * could no longer be withdrawn. It goes by how soon the peer acknowledges them. The caller locks; zero is a new one. */
#pragma once

#include "base/clock.h"
#include "link/engine.h"

/* How long the queue on the path may be, for bytes that other work must get past, and for those that it waits for. */
#define OB_SHORT_QUEUE (80 * OB_MILLISECOND)
#define OB_LONG_QUEUE (700 * OB_MILLISECOND)

enum { OB_PACER_FLIGHTS = 256 };

/* A message that is not known to have arrived. */
typedef struct ob_flight {
    uint64_t number;
    int64_t sent_at;
    size_t size, in_flight; /* with all that were ahead of it */
} ob_flight;

typedef struct ob_pacer {
    ob_flight flights[OB_PACER_FLIGHTS];
    uint64_t oldest, next;
    size_t in_flight;
    double rate;        /* bytes a second */
    int64_t round_trip; /* with no queue */
} ob_pacer;

/* The bytes in flight that keep the path full and put `queue` in front of a later message. */
size_t ob_pacer_limit(const ob_pacer *pacer, int64_t queue);

/* Waits until fewer than that are in flight, or the link has ended. */
void ob_pacer_await_room(ob_pacer *pacer, ob_link *link, int64_t queue);

/* Call at most once after each wait. A small message must have been `urgent`. */
void ob_pacer_note_sent(ob_pacer *pacer, uint64_t number, size_t size, int64_t sent_at);
