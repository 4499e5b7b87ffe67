/* A worker's configuration: its session's key, what that key may use, and the server's settings. The supervisor fills
 * it in (supervisor/worker_configs.c) and sends it before the session's first socket. It is plain data, and holds no
 * secret. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "server/core/accounting.h"

enum { OB_MAX_KEY_NAME = 64, OB_KEY_ID_DIGITS = 32 };

#define OB_OWNER_NAME "owner"

/* Absolute paths, each ended by a zero byte; an empty one ends the list. */
typedef struct ob_path_list {
    char paths[2 * PATH_MAX];
} ob_path_list;

#define OB_ANSWERS_FOLDER "answers" /* in a key's cache folder */

typedef struct ob_cache_config {
    char folder[PATH_MAX]; /* in a worker's configuration the key's own, in the common one that of all keys; empty: no
                              cache */
    uint64_t limit;        /* bytes, for each key */
    char name[OB_MAX_KEY_NAME +
              1]; /* in the common configuration that of --cache-as, if any; in a worker's, the folder's label */
} ob_cache_config;

typedef struct ob_gpu {
    unsigned number;             /* in nvidia-smi on the server */
    char name[OB_GPU_NAME_SIZE]; /* for CUDA_VISIBLE_DEVICES */
} ob_gpu;

typedef struct ob_gpu_list {
    size_t count;
    ob_gpu gpus[OB_MAX_GPUS];
} ob_gpu_list;

typedef struct ob_worker_config {
    /* The session's. */
    uint64_t session; /* its number in `outboard status`; 0 unless it is for CUDA */
    unsigned account; /* in the key's accounting */

    /* The key's. */
    char key_name[OB_MAX_KEY_NAME + 1];
    char key_id[OB_KEY_ID_DIGITS + 1]; /* hexadecimal, derived from the secret, which it does not give away */
    bool is_owner;                     /* the key is the one in the server's key file */
    ob_gpu_list gpus;                  /* empty: all of the server's */
    uint64_t memory_limit;             /* at the start; `ob_accounting_limit` follows changes */
    char jit_cache[PATH_MAX];          /* for the driver's compiled kernels; empty: none */
    ob_path_list own;                  /* folders inside hidden ones that this key's workers may use all the same */

    /* The server's. */
    ob_path_list hidden; /* files and folders that a confined worker cannot open */
    ob_cache_config cache;
    char driver[PATH_MAX]; /* as --driver gave it, for confinement */
    char cupti[PATH_MAX];  /* empty: look for it in the usual places */
    bool shuns_cupti;

    bool is_unconfined, logs_json;
    bool never_dials;   /* a session's standby */
    bool never_parks;   /* unless the program asks */
    int64_t park_after; /* nanoseconds for which a connected session is idle before it parks; 0: for ever */
    int64_t grace;      /* nanoseconds for which a cut session is kept unless it is parked */
} ob_worker_config;

/* This worker's configuration. It never changes, and is all zeroes in a process that is no worker. */
const ob_worker_config *ob_worker_config_get(void);

/* The files that come with a configuration. */
typedef struct ob_worker_config_files {
    int accounting, locks; /* see accounting.h and room.h */
} ob_worker_config_files;

/* Does not block: a new channel has room for it. False if the worker has gone. */
bool ob_worker_config_send(int channel, const ob_worker_config *sent, ob_worker_config_files files);

/* Waits for the configuration on `channel`, and joins the accounting that comes with it. False if the supervisor has
 * gone. */
bool ob_worker_config_receive(int channel);

/* Adds a file or folder by its real path. At least the folder that holds it must exist. */
ob_status ob_path_list_add(ob_path_list *list, const char *path, ob_error *error);

/* False if the worker might reach what is there, so that no session may start. */
bool ob_worker_config_hide(ob_worker_config *to, const char *path, ob_error *error);
