/* The one status type inside Outboard, and the sentence that goes with a failure. */
#pragma once

#include "base/compiler.h"

typedef enum ob_status {
    OB_OK = 0,
    OB_AGAIN,       /* nothing yet; not a failure */
    OB_CLOSED,      /* the peer has gone */
    OB_TIMED_OUT,   /* a deadline passed */
    OB_UNREACHABLE, /* no server at that address */
    OB_DENIED,      /* wrong or missing key */
    OB_VERSION,     /* the peer speaks another protocol version */
    OB_INVALID,     /* bad input from a user, or bad bytes from a peer */
    OB_NO_MEMORY,
    OB_NO_GPU,
    OB_SYSTEM, /* a system call failed; the message has its error */
} ob_status;

/* `message` is one line for the user: the cause, then the cure. */
typedef struct ob_error {
    ob_status status;
    char message[512];
} ob_error;

/* Fills `error`, which may be null, and returns `status`. */
ob_status ob_error_set(ob_error *error, ob_status status, const char *format, ...) OB_PRINTF(3, 4);

/* The same, with OB_NO_MEMORY and its usual message. */
ob_status ob_error_no_memory(ob_error *error);
