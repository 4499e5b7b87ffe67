/* The inside of a link.
 *
 *     send.c     messages into frames        transmit.c  a lane's frames onto its wire
 *     inbox.c    frames into messages        ingest.c    a lane's wire into frames
 *     receive.c  the receiver's calls        lane.c      a lane's thread: heartbeats, and noticing a cut
 *     link.c     its life                    rejoin.c    a new wire for a lane, at either end
 *     loan.c     giving lent memory back
 *
 * Locks are taken in the order: a lane's `in`, a lane's `out`, then any one of the rest, then the pool's. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "base/doorbell.h"
#include "link/admit.h"
#include "link/dial.h"
#include "link/frame.h"
#include "link/wire.h"

/* A stream of counted frames in each direction, which goes on from one wire to the next. The main lane orders the
 * messages, and callers read and write it themselves. A bulk lane carries pieces, and only its own thread does. */
typedef struct ob_lane {
    ob_link *link;
    unsigned index;
    int wake_fd;             /* for its thread; -1 until that is started */
    _Atomic(ob_wire *) wire; /* changed only by its thread, which then holds both locks */
    atomic_bool is_usable;   /* the peer has said hello on this wire, and is not silent */
    atomic_bool is_dozing;   /* its thread wants a wake-up: the main one for traffic, a bulk one for a new piece */
    atomic_bool is_suspect;  /* the main lane was cut, so this one's path may be gone too */

    /* Guarded by the link's `lock`. */
    bool is_started;
    ob_wire *offered;
    uint64_t offers, newest_offer;

    OB_CACHE_ALIGNED _Atomic(ob_frame *) handed; /* for a bulk lane to queue, newest first */
    atomic_uint backlog;                         /* pieces handed or queued, and not yet written */
    atomic_uint recallable;                      /* pieces that a recall must copy */
    atomic_bool report_is_due;
    atomic_bool fills_path; /* as its connection */
    _Atomic int64_t usable_since;
    _Atomic uint64_t hosts; /* the same for lanes between the same two addresses */

    OB_CACHE_ALIGNED struct {
        pthread_mutex_t lock;
        ob_frame *oldest, *newest, *unwritten; /* the queue; what precedes `unwritten` awaits acknowledgement */
        ob_frame *last_numbered;               /* among the unwritten frames, the last that is no piece; or null */
        size_t overtaking;                     /* the bytes put ahead of pieces since one was written */
        uint64_t released, written;            /* counts of frames */
        size_t retained;                       /* the cost of the small messages in the queue */
        bool awaits_hello;                     /* to learn where to go on */
        bool is_blocked;
        struct iovec parts[2]; /* the frame that is being written, if the first has a length */
        size_t done;
        struct {
            ob_frame_header header;
            ob_hello hello;
        } own; /* an uncounted frame */
        ob_frame_header reported;
    } out;

    OB_CACHE_ALIGNED struct {
        pthread_mutex_t lock;
        uint64_t received; /* counted frames */
        uint64_t heard;    /* grows with every sign of life */
        bool is_greeted;
        bool is_direct; /* no relay stands between the ends of this wire */
        ob_hello hello;
        ob_frame_header header;
        ob_frame *frame; /* once its header is whole; a piece belongs to its message already */
        size_t done;
        atomic_bool has_buffered;
    } in;
} ob_lane;

typedef struct ob_message {
    struct ob_message *next, *next_partial;
    uint64_t number;
    uint32_t size, missing; /* pieces */
    uint8_t sequence;
    bool is_express, has_place; /* or has been refused one */
    ob_size_class size_class;
    ob_link_place place;
    ob_frame *pieces[];
} ob_message;

typedef struct ob_message_queue {
    ob_message *first, *last;
} ob_message_queue;

struct ob_link {
    const ob_transport *transport;
    ob_link_settings settings; /* with the times filled in */
    bool is_client, has_own_grace;
    ob_pass pass; /* a client's */
    int64_t first_dial_time;
    char ending[OB_MAX_REASON + 40]; /* a client's `failure`, if the server has said why it ended the session */
    pid_t process;
    atomic_int holders;

    _Atomic(const char *) failure;       /* the first cause; sending stops */
    atomic_bool is_ended;                /* by this end: receiving stops too */
    atomic_bool is_stopped;              /* nothing more will cross; the threads leave */
    atomic_bool has_left, peer_has_left; /* by a goodbye */
    atomic_bool is_exiting, peer_is_exiting;
    atomic_bool is_distant; /* as the latest main wire */
    _Atomic uint64_t goodbye_number, last_large_number;

    int descriptor, signal_fd; /* an epoll set of this event counter and, once `is_watched`, of the main wire */
    atomic_int input_fd;       /* the main wire's, or -1 */
    atomic_bool is_watched;    /* set under the main lane's `in.lock` */
    atomic_bool is_signalled, wants_room;

    pthread_mutex_t lock; /* guards the observer, and the lanes' starts and offers */
    ob_link_observer observer;
    void *observer_context;
    bool is_lost;

    atomic_uint spinners;   /* threads within `ob_link_spin` */
    atomic_uint lane_count; /* no lane from here on has been started */
    atomic_uint recalls;    /* threads within `ob_link_recall` */
    _Atomic uint64_t large_bytes, striped, resumptions, retained, copied, placed, pieces_received;
    ob_frame_pool pool;

    /* For those who wait for the peer or a lane. */
    OB_CACHE_ALIGNED atomic_uint changes;
    ob_doorbell changed;
    atomic_uint waiting_for_peer;
    _Atomic uint64_t acknowledged;
    _Atomic uint32_t credited[OB_SIZE_CLASSES];

    /* Changed under the main lane's `out.lock`. */
    OB_CACHE_ALIGNED _Atomic uint64_t last_number;
    uint32_t spent[OB_SIZE_CLASSES];

    OB_CACHE_ALIGNED struct {
        pthread_mutex_t lock;
        ob_message_queue ready, held; /* held: partial, or behind a partial one of its sequence */
        ob_message *partial;
        uint32_t held_count[UINT8_MAX + 1], held_express;
        ob_link_placer placer;
        void *placer_context;
        uint64_t announced;
        uint32_t charged[OB_SIZE_CLASSES];
        atomic_bool has_ready;
        _Atomic uint64_t arrived;
    } inbox;

    /* Belongs to the one thread that is receiving. */
    OB_CACHE_ALIGNED ob_message *current;
    uint64_t current_number;
    size_t current_offset;
    uint32_t unreported[OB_SIZE_CLASSES];
    _Atomic uint32_t taken[OB_SIZE_CLASSES];

    ob_lane lanes[1 + OB_MAX_BULK_LANES];
};

#define OB_NO_MEMORY_FOR_MESSAGE "out of memory for a message"
#define OB_BROKEN_RULES "the peer broke the link's protocol"

static inline ob_lane *ob_link_main_lane(ob_link *link)
{
    return &link->lanes[0];
}

/* ---- link.c ---- */

/* With one holder and no thread. Null without memory or descriptors. */
ob_link *ob_link_new(const ob_transport *transport, const ob_link_settings *settings);

/* Stops sending. `why` is static, here and below. */
void ob_link_fail(ob_link *link, const char *why);

/* Nothing more will cross, but what has arrived can be received. Returns OB_CLOSED. */
ob_status ob_link_stop(ob_link *link, const char *why);

/* Stops it, and receiving too. Returns OB_CLOSED. */
ob_status ob_link_end(ob_link *link, const char *why);

void ob_link_tell_observer(ob_link *link, ob_link_event event, const char *why);

/* Makes the descriptor readable. */
void ob_link_signal(ob_link *link);

void ob_link_note_change(ob_link *link);

/* Sleeps until `changes` is no longer `seen`. False at the deadline. */
bool ob_link_await_change(ob_link *link, unsigned seen, int64_t deadline);

/* The same, while the main lane's thread reads for us. */
bool ob_link_await_peer(ob_link *link, unsigned seen, int64_t deadline);

/* Counts a large message in either direction; OB_BULK_BEFORE_LANES of them open the bulk lanes. */
void ob_link_note_large(ob_link *link, size_t size);

/* ---- receive.c ---- */

/* The main lane has this wire now, which may be null. The caller holds its `in.lock`. */
void ob_link_follow_wire(ob_link *link, ob_wire *wire);

/* ---- lane.c ---- */

/* Starts its thread, unless that runs already. */
bool ob_lane_start(ob_lane *lane);
void ob_lane_wake(ob_lane *lane);

static inline void ob_lane_wake_if_dozing(ob_lane *lane)
{
    if (atomic_load(&lane->is_dozing) && atomic_exchange(&lane->is_dozing, false))
        ob_lane_wake(lane);
}

/* ---- rejoin.c ---- */

/* For the lane's thread, or before there is one. */
void ob_lane_install(ob_lane *lane, ob_wire *wire);
void ob_lane_drop(ob_lane *lane, bool orderly);

/* The newest wire that the peer has brought for the lane, or null. */
ob_wire *ob_lane_take_offer(ob_lane *lane);

/* Makes attempt number `failures` for a client's lane. `dialing` tells why it gave null. */
ob_wire *ob_lane_dial(ob_lane *lane, unsigned failures, ob_dialing *dialing);

/* Starts a client's bulk lanes, if they are due. */
void ob_link_open_bulk_lanes(ob_link *link, const ob_hello *server);

/* On a distant path, a transfer of more than this, or of several large messages at once, is long. */
#define OB_LONG_TRANSFER (3 * OB_PIECE_SIZE)
#define OB_BULK_BEFORE_LANES ((uint64_t)4 << 20)

/* ---- transmit.c: the caller holds `out.lock`, except for the last two ---- */

/* A message or an announcement goes ahead of the pieces that wait. */
void ob_lane_enqueue(ob_lane *lane, ob_frame *frame);

/* Whether so much waits to be written that a message behind it would be held up for long. */
bool ob_lane_is_backed_up(const ob_lane *lane);

bool ob_lane_enqueue_handed(ob_lane *lane); /* whether there was any */
void ob_lane_release_acknowledged(ob_lane *lane);

/* Writes what the wire takes, and leaves the rest to the lane's thread. */
void ob_lane_transmit(ob_lane *lane);

/* Starts a new wire with this hello. */
void ob_lane_restart_output(ob_lane *lane, ob_hello hello);

/* Goes on after the `received` frames that the peer has. False if it cannot have that many. */
bool ob_lane_rewind(ob_lane *lane, uint64_t received);

bool ob_lane_has_news(const ob_lane *lane);

void ob_lane_hand(ob_lane *lane, ob_frame *piece);

/* Tells the peer now what has arrived and what was taken. */
void ob_link_report(ob_link *link);

/* ---- loan.c ---- */

/* Call just before the piece's lent bytes are read. */
void ob_lane_preview(const ob_lane *lane, ob_frame *piece);

/* Copies the recallable pieces in its queue. The caller holds `out.lock`. */
void ob_lane_copy_recallable(ob_lane *lane);

/* ---- ingest.c ---- */

/* Takes in what has arrived. The receiver stops at the first message; anyone else signals the descriptor for it. The
 * caller holds `in.lock`. */
void ob_lane_ingest(ob_lane *lane, bool is_receiver);

/* Takes in from the main lane, unless another thread is at it. */
void ob_link_try_ingest(ob_link *link, bool is_receiver);

/* ---- inbox.c ---- */

/* Makes the frame that a piece is to be read into. Returns why the link must stop, or null. */
const char *ob_inbox_expect(ob_link *link, const ob_frame_header *header, ob_frame **piece);

/* Frees a frame that will not be read to its end. */
void ob_inbox_withdraw(ob_link *link, ob_frame *frame);

/* Takes over a counted frame. Returns why the link must stop, or null. */
const char *ob_inbox_add(ob_link *link, ob_frame *frame, bool *completes_large);
ob_message *ob_inbox_take(ob_link *link);
void ob_inbox_clear(ob_link *link);
void ob_message_free(ob_link *link, ob_message *message);
