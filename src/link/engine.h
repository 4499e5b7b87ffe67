/* Links within one process, with no supervisor: dialing, accepting, and calls that do not block. */
#pragma once

#include <poll.h>

#include "link/core/address.h"
#include "link/core/crypto.h"
#include "link/core/settings.h"
#include "link/link.h"

typedef enum ob_link_event {
    OB_LINK_CUT,     /* calls block or queue until it is back */
    OB_LINK_RESUMED, /* follows each OB_LINK_CUT, unless the link is lost */
    OB_LINK_LOST,    /* for good, and not by this end's own shutdown; what has arrived can still be received */
} ob_link_event;

/* Runs on one of the link's threads, never after `ob_link_close` has returned. It must not block or close the link. */
typedef void (*ob_link_observer)(void *context, ob_link_event event, const char *why);

/* Replaces the observer. If the link is already lost, the new one hears so at once. */
void ob_link_observe(ob_link *link, ob_link_observer observer, void *context);

/* One attempt. OB_UNREACHABLE, OB_CLOSED and OB_TIMED_OUT are worth another; OB_DENIED and OB_VERSION are not. From
 * then on the link dials again by itself whenever it is cut. */
ob_status ob_link_dial(const ob_address *peer, const ob_secret *key, const ob_link_settings *settings, int64_t deadline,
                       ob_link **link, ob_error *error);

typedef struct ob_link_acceptor ob_link_acceptor;

/* Is given each new link, to keep and close, on the acceptor's thread. It must not block. */
typedef void (*ob_link_welcome)(void *context, ob_link *link);

/* Listens on a thread of its own, which also lets its links' lanes and resumptions in. Replaces port 0. */
ob_status ob_link_acceptor_start(ob_address *address, const ob_secret *key, const ob_link_settings *settings,
                                 ob_link_welcome welcome, void *context, ob_link_acceptor **acceptor, ob_error *error);

/* The same, for clients that make another `ob_request` than OB_REQUEST_LINK. */
ob_status ob_link_acceptor_start_for(uint16_t request, ob_address *address, const ob_secret *key,
                                     const ob_link_settings *settings, ob_link_welcome welcome, void *context,
                                     ob_link_acceptor **acceptor, ob_error *error);

/* No welcome runs after this. Its links live on, but can no longer be resumed. */
void ob_link_acceptor_stop(ob_link_acceptor *acceptor);

/* What becomes of a large message's parts of more than OB_LINK_ALWAYS_COPIED bytes. */
typedef enum ob_link_loan {
    OB_LINK_COPIED,     /* they may be reused on return */
    OB_LINK_LENT,       /* lanes read them in place, until the peer has the message or `ob_link_reclaim` */
    OB_LINK_RECALLABLE, /* the same, or until `ob_link_recall` */
} ob_link_loan;

enum { OB_LINK_ALWAYS_COPIED = 64 << 10 };

/* Shown some lent bytes on a bulk lane's thread, just before that reads them. They are then fetched from memory
 * only once. It may be shown some twice and others never, and must not use the link. */
typedef void ob_link_preview(const void *bytes, size_t size);

typedef struct ob_link_terms {
    int64_t deadline;         /* on `ob_now`'s clock; 0: do not block; or OB_NO_DEADLINE */
    uint64_t tag;             /* if not 0, and the message is large, the peer's placer is asked where it should land */
    ob_link_preview *preview; /* or null */
    ob_link_loan loan;
    /* Messages of one sequence arrive in order, and never wait for another's. `ob_link_send` uses 0. */
    uint8_t sequence;
    bool urgent;  /* have it acknowledged at once, rather than with other traffic or after some milliseconds */
    bool express; /* it waits only for earlier express messages, while later ones of its sequence still wait for it */
} ob_link_terms;

/* A sequence from 1 to 255 for the calling thread. */
uint8_t ob_link_thread_sequence(void);

/* Takes the whole message or none of it: OB_AGAIN if there was no room by the deadline. Messages are numbered from 1;
 * `number` may be null. */
ob_status ob_link_submit(ob_link *link, const struct iovec *parts, size_t count, ob_link_terms terms, uint64_t *number);

/* Ends the OB_LINK_RECALLABLE loans of all calls that have returned. The lanes copy what the peer has not acknowledged,
 * side by side, so this never waits for the network. */
void ob_link_recall(ob_link *link);

/* Stops the link for good, without waiting for the peer. Lent and placed memory is then its owner's again. */
void ob_link_reclaim(ob_link *link);

/* A message's bytes from `offset` on lie at `bytes`. */
typedef struct ob_link_place {
    void *bytes;   /* null: they stay in the link's own memory */
    size_t offset; /* at most OB_LINK_MAX_PLACE_OFFSET */
} ob_link_place;

enum { OB_LINK_MAX_PLACE_OFFSET = 128 << 10 };

/* Says where the lanes should put a large message of `size` bytes with a tag. They write there from then until
 * `ob_link_poll` gives the message, in any order, even among messages. It runs on any thread that reads a lane, for one
 * message at a time, and must not block or call the link. The tag is the peer's word. */
typedef ob_link_place (*ob_link_placer)(void *context, uint64_t tag, size_t size);

void ob_link_set_placer(ob_link *link, ob_link_placer placer, void *context);

/* Drops what is unread of the current message. */
void ob_link_skip_rest(ob_link *link);

/* Of the message that is being read. `ob_link_read` copies nothing when it is asked to put bytes where they are. */
ob_link_place ob_link_current_place(const ob_link *link);

/* Every message up to this number has arrived whole in the peer's process. */
uint64_t ob_link_acknowledged(const ob_link *link);

/* OB_OK once `number` is acknowledged; else OB_TIMED_OUT or OB_CLOSED. */
ob_status ob_link_await_acknowledgement(ob_link *link, uint64_t number, int64_t deadline);

/* The sender's number for the message that `ob_link_poll` last gave. Such a message has arrived whole, so
 * `ob_link_read` never blocks. */
uint64_t ob_link_current_number(const ob_link *link);

/* The same for the link's whole life. After `ob_link_poll` has said OB_AGAIN and `ob_link_arm` true, it becomes
 * readable when a message may have arrived, the link has died, or there may be room after an OB_AGAIN from
 * `ob_link_submit`. Only `ob_link_poll` clears it. */
int ob_link_descriptor(ob_link *link);

/* Stands in for the descriptor during one `poll`, and costs less. */
enum { OB_LINK_WAITS = 2 };
void ob_link_list_waits(const ob_link *link, struct pollfd waits[OB_LINK_WAITS]);

/* Call before each sleep on the descriptor. False: poll again instead. */
bool ob_link_arm(ob_link *link);

/* Whether all that is left for `ob_link_poll` is sure to wake a sleeper, so that a receiver may leave without the
 * system call that would say OB_AGAIN. */
bool ob_link_may_leave(ob_link *link);

/* The address that was dialed; empty for a link that was accepted. */
const ob_address *ob_link_peer(const ob_link *link);

bool ob_link_has_bulk_lanes(const ob_link *link);

typedef struct ob_link_statistics {
    uint64_t resumptions; /* of any lane */
    uint64_t striped;     /* bytes given to the bulk lanes */
    uint64_t retained;    /* bytes kept until the peer acknowledges them */
    uint64_t copied;      /* bytes of large messages that were copied for that */
    uint64_t placed;      /* bytes that landed where the placer said */
    unsigned bulk_lanes;  /* that are connected */
    bool is_connected;
} ob_link_statistics;

ob_link_statistics ob_link_measure(ob_link *link);
