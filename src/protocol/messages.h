/* The messages of a CUDA session. docs/internals/architecture.md tells how they fit together. */
#pragma once

#include <stdint.h>

#include "protocol/window.h"

/* Limits, which the worker enforces. */
#define OB_MAX_MESSAGE_BODY ((size_t)32 << 20) /* and of one reply */
#define OB_MAX_COMMAND ((size_t)2 << 30)       /* a module image is the only thing that comes near */
#define OB_COMMAND_WINDOW ((size_t)64 << 20)   /* bytes sent and not yet credited */
enum { OB_MAX_THREADS = 16384, OB_MAX_DEVICES = 64, OB_MAX_HANDLES = 1 << 22 };

/* ---- To the worker: each link message is one head and its body. ---- */

typedef enum ob_message_type {
    OB_MESSAGE_OPEN = 1, /* first, and only once. subject: the client's release, in every version; body: ob_open */
    OB_MESSAGE_COMMANDS, /* whole commands */
    OB_MESSAGE_BULK,     /* bytes for the next command that asks for them; several in a row are joined */
    /* The rest pass the command queue by, so they arrive even while the driver blocks. */
    OB_MESSAGE_HOST_DONE,       /* subject: the serial of a host call; body: the bytes that it was to fetch */
    OB_MESSAGE_MIRROR,          /* changes to shared host memory */
    OB_MESSAGE_PARCEL,          /* subject: an ob_parcel_message */
    OB_MESSAGE_ABANDON,         /* body: tickets of downloads, whose bytes need not be sent */
    OB_MESSAGE_PACKED_COMMANDS, /* as OB_MESSAGE_COMMANDS, and in its order. subject: their size; body: them, in zstd */
} ob_message_type;

typedef struct ob_message_head {
    uint32_t type;
    uint32_t subject;
} ob_message_head;

typedef struct ob_open {
    uint64_t essential_signature;
    ob_window window;
} ob_open;

/* `op` is an ob_op, or one of these. */
enum {
    OB_COMMAND_SELECT = 0xff00, /* ob_selection: whose commands follow */
    OB_COMMAND_IN_BULK,         /* the command is too large for a batch, and came as bulk bytes */
};

typedef struct ob_command_head {
    uint16_t op;
    uint16_t waited;
    uint32_t size; /* of the arguments, a multiple of 8 */
} ob_command_head;

typedef struct ob_selection {
    uint32_t thread;
    uint32_t capture_mode;
    uint64_t context;
} ob_selection;

/* ---- To the client: each link message is one or more notices, each a head and its body. ---- */

typedef enum ob_notice_type {
    OB_NOTICE_REPLY = 1, /* subject: thread; code: result; detail: nanoseconds since the call arrived; body: outputs */
    OB_NOTICE_DONE,      /* subject: ticket; code: result; detail: whether packed; body: downloaded bytes */
    OB_NOTICE_FAILURE, /* of a posted command, or a fault. subject: context; code: result; detail: thread << 32 | op */
    OB_NOTICE_CREDIT,  /* detail: all the command and bulk bytes consumed so far */
    OB_NOTICE_HOST_CALL,   /* subject: id; code: the stream's status; detail: serial, or 0 for no answer */
    OB_NOTICE_OUTPUT,      /* subject: 1 for stdout, 2 for stderr; body: what kernels printed */
    OB_NOTICE_MIRROR,      /* changes to shared host memory */
    OB_NOTICE_FATAL,       /* body: why the worker gives up */
    OB_NOTICE_CALLBACK,    /* subject: listener; code: log level; body: a log message, or a CUasyncNotificationInfo */
    OB_NOTICE_PARCEL,      /* code: an ob_parcel_notice */
    OB_NOTICE_ECHO,        /* detail: what obEcho was given */
    OB_NOTICE_CORE_DUMP,   /* subject: context; code: ob_core_dump_piece; detail: offset; body: bytes of the file */
    OB_NOTICE_RECALL,      /* another session lacks the memory that is held ahead for this one */
    OB_NOTICE_EVENT_TIMES, /* body: ob_event_time, repeated */
    OB_NOTICE_PROFILE,     /* code: an ob_profile_notice */
} ob_notice_type;

typedef struct ob_notice {
    uint32_t type;
    uint32_t code;
    uint64_t subject;
    uint64_t detail;
    uint64_t size;
} ob_notice;

/* The link's tag on a long download is its ticket. This one is on a message of pages, whose body follows one head. */
#define OB_TAG_OF_PAGES UINT64_MAX
