/* Moving a session to another server: docs/internals/move.md. The client leads. The worker that *leaves* writes
 * records, from which the one that *arrives* rebuilds the session. */
#pragma once

#include "link/core/address.h"
#include "link/core/crypto.h"
#include "link/greeting.h"
#include "protocol/cuda/session.h"

/* Outside their enums, so that a peer that cannot move sessions still agrees on everything else. */
enum { OB_MESSAGE_MOVE = 64, OB_NOTICE_MOVE = 64 };

/* Raise it when a record or a message here gets another meaning. */
enum { OB_MOVE_VERSION = 2 };

enum {
    OB_MOVE_PIECE = 1 << 20,                  /* of memory, in one record */
    OB_MOVE_MAX_RECORD = OB_MOVE_PIECE + 256, /* with its head */
    OB_MOVE_WINDOW = 64,                      /* records that the client has yet to pass on */
    OB_MOVE_MAX_REASON = 256,
};

/* The `subject` of an OB_MESSAGE_MOVE. */
typedef enum ob_move_message {
    /* To the worker that leaves, each with an ob_move_order. The first four are answered. */
    OB_MOVE_BEGIN = 1, /* then, as in OB_MOVE_HOLDINGS, those of the session's pieces that the standby has */
    OB_MOVE_COPY,      /* send what has changed, while the program runs */
    OB_MOVE_SETTLE,    /* let all work finish */
    OB_MOVE_FINISH,    /* send the rest; the client sends nothing else meanwhile */
    OB_MOVE_TAKEN,     /* the client has passed on one record */
    OB_MOVE_START_OVER,
    OB_MOVE_STAY,
    OB_MOVE_LEAVE,

    /* To the one that arrives. */
    OB_MOVE_ARRIVE, /* ob_move_arrival, in the place of OB_MESSAGE_OPEN */
    OB_MOVE_DIRECT, /* the records come from the other server */
    OB_MOVE_RECORD,
    OB_MOVE_COMMIT, /* commands follow */
} ob_move_message;

/* How one server reaches the worker that another has started for a session. */
typedef struct ob_move_route {
    ob_address server; /* with a numeric host, or else there is none */
    ob_secret secret;  /* from ob_feed_secret */
} ob_move_route;

typedef struct ob_move_order {
    uint64_t attempt;
    int64_t patience;     /* for OB_MOVE_SETTLE, in nanoseconds */
    uint64_t is_for_file; /* the answers must come behind the records */
    ob_move_route route;
    char text[OB_MOVE_MAX_REASON]; /* why it stays, or where it has gone */
} ob_move_order;

typedef struct ob_move_arrival {
    uint64_t signature; /* of obMoveOffer */
    ob_open open;
    uint64_t yard; /* where in the window the worker may put what is its own */
    uint64_t uses_cache;
} ob_move_arrival;

/* The `code` of an OB_NOTICE_MOVE. */
typedef enum ob_move_notice {
    /* From the worker that leaves. But for the first, `subject` is the attempt. */
    OB_MOVE_WANTED = 1, /* subject: whether the server is stopping; detail: the yard */
    OB_MOVE_RELAY,      /* body: a record */
    OB_MOVE_DONE,       /* detail: the bytes sent, or for OB_MOVE_BEGIN whether the route works */
    OB_MOVE_BUSY,       /* not now. body: why */
    OB_MOVE_FAILED,     /* body: why */
    OB_MOVE_SPOILT,     /* the same, but another attempt may succeed. The one that arrives sends it too, as it ends */

    /* From the one that arrives. */
    OB_MOVE_HOLDINGS, /* body: as for OB_PARCEL_HOLDINGS */
    OB_MOVE_READY,    /* subject: its release; body: its signatures */
    OB_MOVE_REACHED,  /* it has all of one OB_MOVE_COPY or OB_MOVE_FINISH */
} ob_move_notice;

/* Says that the session has a standby, so the worker keeps what a move needs. It comes before obInit. */
CUresult obMoveOffer(void);
