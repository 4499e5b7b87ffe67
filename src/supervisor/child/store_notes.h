/* What the supervisor and the store's process tell each other. Each note is one message on the process's channel. The
 * supervisor closes its end to stop the process. */
#pragma once

#include <errno.h>
#include <sys/socket.h>

#include "store/service/service.h"
#include "supervisor/keys/key_list.h"

enum { OB_STORE_MAX_CLIENTS = 4096, OB_STORE_MAX_CLIENTS_A_KEY = 2048 };
enum { OB_STORE_KEY_RECORDS = 256 }; /* a revoked key keeps its key record until its spaces are saved */

/* The first, after one byte that brings the locked directory, if there is one. It is too large for a single read. */
typedef struct ob_store_setup {
    uint64_t limit;
    ob_worker_config config; /* its own folder is the directory alone */
    char directory[PATH_MAX];
} ob_store_setup;

/* Each later one begins with its kind. */
typedef enum ob_store_note_kind {
    OB_NOTE_KEY_RECORDS, /* the second, and no more than that, with the key records' memory */
    OB_NOTE_SETTINGS,
    OB_NOTE_CLIENT,
    OB_NOTE_ROOM,
    OB_NOTE_STOPPED,
} ob_store_note_kind;

/* Before the first client, and whenever something in it changes. */
typedef struct ob_settings_note {
    ob_store_note_kind kind;
    int64_t save_within;
    size_t key_count;
    ob_key_limit keys[OB_MAX_KEYS + 1];
} ob_settings_note;

/* With the client's channel. */
typedef struct ob_client_note {
    ob_store_note_kind kind;
    ob_key_identity identity;
} ob_client_note;

/* From the process. ROOM comes with a socket, on which the supervisor sends a byte if it has freed any of the disk. */
typedef struct ob_store_report {
    ob_store_note_kind kind;
    bool has_saved_all; /* STOPPED */
    uint64_t bytes;     /* ROOM */
} ob_store_report;

/* Looks at the next note without taking it. False once the other end has closed the channel. */
static inline bool ob_store_note_peek(int channel, ob_store_note_kind *kind)
{
    *kind = OB_NOTE_KEY_RECORDS;
    ssize_t size = recv(channel, kind, sizeof *kind, MSG_PEEK | MSG_DONTWAIT);
    return size > 0 || (size < 0 && errno != ECONNRESET);
}
