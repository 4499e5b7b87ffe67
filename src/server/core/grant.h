/* What a worker knows of its session's key and of the server's settings. The supervisor fills it in
 * (supervisor/grants.c) and sends it before the session's first socket. It is plain data, and holds no secret. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "server/core/ledger.h"

enum { OB_MAX_KEY_NAME = 64, OB_KEY_ID_DIGITS = 32 };

#define OB_OWNER_NAME "owner"

/* Absolute paths, each ended by a zero byte; an empty one ends the list. */
typedef struct ob_path_list {
    char paths[2 * PATH_MAX];
} ob_path_list;

#define OB_ANSWERS_FOLDER "answers" /* in a key's cache folder */

typedef struct ob_cache_terms {
    char folder[PATH_MAX]; /* in a worker's grant the key's own, in the common one that of all keys; empty: no cache */
    uint64_t limit;        /* bytes, for each key */
    char name[OB_MAX_KEY_NAME +
              1]; /* in the common grant that of --cache-as, if any; in a worker's, the folder's label */
} ob_cache_terms;

typedef struct ob_gpu {
    unsigned number;             /* in nvidia-smi on the server */
    char name[OB_GPU_NAME_SIZE]; /* for CUDA_VISIBLE_DEVICES */
} ob_gpu;

typedef struct ob_gpu_list {
    size_t count;
    ob_gpu gpus[OB_MAX_GPUS];
} ob_gpu_list;

typedef struct ob_grant {
    /* The session's. */
    uint64_t session; /* its number in `outboard status`; 0 unless it is for CUDA */
    unsigned account; /* in the key's ledger */

    /* The key's. */
    char key_name[OB_MAX_KEY_NAME + 1];
    char key_id[OB_KEY_ID_DIGITS + 1]; /* hexadecimal, derived from the secret, which it does not give away */
    bool is_owner;                     /* the key is the one in the server's key file */
    ob_gpu_list gpus;                  /* empty: all of the server's */
    uint64_t memory_limit;             /* at the start; `ob_ledger_limit` follows changes */
    char jit_cache[PATH_MAX];          /* for the driver's compiled kernels; empty: none */
    ob_path_list own;                  /* folders inside hidden ones that this key's workers may use all the same */

    /* The server's. */
    ob_path_list hidden; /* files and folders that a confined worker cannot open */
    ob_cache_terms cache;
    char driver[PATH_MAX]; /* as --driver gave it, for confinement */

    bool is_unconfined, logs_json;
    bool never_parks;   /* unless the program asks */
    int64_t park_after; /* nanoseconds for which a connected session is idle before it parks; 0: for ever */
    int64_t grace;      /* nanoseconds for which a cut session is kept unless it is parked */
} ob_grant;

/* This worker's grant. It never changes, and is all zeroes in a process that is no worker. */
const ob_grant *ob_grant_get(void);

/* The files that come with a grant. */
typedef struct ob_grant_files {
    int ledger, locks; /* see ledger.h and room.h */
} ob_grant_files;

/* Does not block: a new channel has room for it. False if the worker has gone. */
bool ob_grant_send(int channel, const ob_grant *sent, ob_grant_files files);

/* Waits for the grant on `channel`, and joins the ledger that comes with it. False if the supervisor has gone. */
bool ob_grant_receive(int channel);

/* Adds a file or folder by its real path. At least the folder that holds it must exist. */
ob_status ob_path_list_add(ob_path_list *list, const char *path, ob_error *error);

/* False if the worker might reach what is there, so that no session may start. */
bool ob_grant_hide(ob_grant *to, const char *path, ob_error *error);
