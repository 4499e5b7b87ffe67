/* The supervisor is the main process of `outboard serve`: one event loop that admits clients and gives each a worker
 * process. It never loads the driver, so a crash there takes only one session. */
#pragma once

#include "base/error.h"
#include "link/core/address.h"
#include "link/core/crypto.h"
#include "link/core/settings.h"
#include "supervisor/bequest.h"
#include "supervisor/keys/key_list.h"

typedef struct ob_supervisor ob_supervisor;

enum { OB_MAX_LISTENERS = 16 };

typedef struct ob_listeners {
    size_t count;
    ob_address addresses[OB_MAX_LISTENERS];
    int sockets[OB_MAX_LISTENERS];
} ob_listeners;

/* Takes over the sockets. From here on SIGTERM and SIGINT are held for `ob_supervisor_run`. Null without memory. */
ob_supervisor *ob_supervisor_new(const ob_listeners *listeners, const ob_link_settings *settings, const ob_secret *key,
                                 const char *driver_path);

/* What every configuration starts from: the place for the server's settings. Fill it in before `ob_supervisor_run`. */
ob_worker_config *ob_supervisor_common_config(ob_supervisor *supervisor);

/* How this server was started, and so how its successor is. The lists end with null. */
typedef struct ob_invocation {
    char program[PATH_MAX];
    char **arguments, **environment;
    char **flags; /* that give the settings in force, wherever those came from */
} ob_invocation;

/* A successor is first run with this in place of `serve`. Its last line says whether it could take over. */
#define OB_REHEARSAL_COMMAND "rehearse"
#define OB_REHEARSAL_PASSED "ready to take over"

/* Keeps a request to restart for `ob_supervisor_run`. Call it before there are other threads. */
void ob_restart_hold_requests(void);

/* The key with which the predecessor served. */
bool ob_inheritance_owners_key(const ob_bequest *bequest, ob_secret *secret);

/* How the server is shared and run. The strings must last. */
typedef struct ob_serve_options {
    const char *key_file, *key_list;     /* either may be null */
    const char *store_dir, *store_limit; /* as the flags gave them, or null */
    ob_key_list_reader read_key_list;
    int64_t drain_timeout, grace, park_after, keep_parked, store_save_within; /* nanoseconds */
    bool is_for_one_job;                                                      /* `--via` started it, and may stop it */
    bool never_parks, never_dials, is_unconfined, logs_json;
    const ob_invocation *invocation; /* null if it cannot restart */
    const ob_bequest *bequest;       /* null unless it is a successor; until `ob_supervisor_take_over` */
    bool is_rehearsal;
} ob_serve_options;

/* Fails if the list of keys cannot be read, or the bequest cannot be taken. It leaves inherited children alone. */
ob_status ob_supervisor_configure(ob_supervisor *supervisor, const ob_serve_options *options, ob_error *error);

/* Takes over a listening socket, for /metrics and /healthz. False without memory. */
bool ob_supervisor_serve_metrics(ob_supervisor *supervisor, const ob_address *address, int listener);

/* For a successor: starts to act on what it has inherited, and reports the restart, or the `failure` of it. */
void ob_supervisor_take_over(ob_supervisor *supervisor, const char *failure);

/* Serves until SIGINT, or until SIGTERM and the drain that it starts. */
void ob_supervisor_run(ob_supervisor *supervisor);

/* Ends every session and waits for its worker. False if the store could not save all that it had acknowledged. */
bool ob_supervisor_free(ob_supervisor *supervisor);
