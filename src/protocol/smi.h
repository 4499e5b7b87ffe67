/* Messages of OB_REQUEST_SMI. The client sends one; the server sends output, and last the exit status. */
#pragma once

enum { OB_SMI_MAX_MESSAGE = 16384, OB_SMI_MAX_ARGUMENTS = 256 };

/* The first byte of each message. */
typedef enum ob_smi_kind {
    OB_SMI_STDOUT = 1,
    OB_SMI_STDERR = 2,
    OB_SMI_EXIT = 3,    /* one byte: the status, as a shell gives it */
    OB_SMI_PROBLEM = 4, /* why it was not run */

    /* The arguments, each ended by a zero byte. Programs buffer their output unless it goes to a terminal. */
    OB_SMI_RUN = 5,
    OB_SMI_RUN_ON_TERMINAL = 6,
} ob_smi_kind;
