/* The supervisor's private state, and the functions that the files of this folder share. All of it belongs to one
 * thread, which runs the event loop in supervisor.c. */
#pragma once

#include <event2/event.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <sys/types.h>

#include "link/crowd.h"
#include "link/greeting.h"
#include "server/core/room.h"
#include "supervisor/supervisor.h"

/* A connection, from its arrival until it is answered or given to a worker. */
typedef struct ob_handshake ob_handshake;

/* Whom a session belongs to: a key that the server takes, or took and has not forgotten yet. */
typedef struct ob_principal {
    TAILQ_ENTRY(ob_principal) entry;
    ob_key_terms terms;
    bool is_owner;
    bool is_replaced; /* a restart found that it has ceased to be the owner's key, or has become that */

    /* A key that has left the list ends in three steps, so that a slip can be undone. A time of 0 is never. */
    bool is_refused;   /* it starts nothing new */
    int64_t evict_at;  /* from then on it has no sessions */
    int64_t revoke_at; /* then `is_revoked` is set, and what it has stored goes */
    bool is_revoked;

    ob_accounting *accounting; /* null until its first session */
    int accounting_fd;
    bool has_account[OB_MAX_SESSIONS];
    size_t session_count; /* of every kind */
    uint64_t sessions_started, past_received, past_sent;
} ob_principal;

enum { OB_MAX_CLIENT_TEXT = 64 };

typedef struct ob_session {
    LIST_ENTRY(ob_session) entry;
    ob_principal *principal;
    ob_account *account; /* its worker writes there, so nothing in it can be trusted */
    uint16_t request;
    uint64_t number;
    int64_t started_at;
    char client[OB_MAX_CLIENT_TEXT];
    const char *why_evicted;
    ob_session_id id;
    ob_secret secret;
    pid_t worker;
    char release[32]; /* of the worker */
    int channel;      /* to the worker */
    bool is_ending, has_no_slot;
    unsigned graces;                 /* given to its worker beyond the first, for filling the cache */
    int64_t wanted_since, wanted_at; /* when others first and last lacked its memory */
    struct ob_supervisor *supervisor;
    struct event *kill_timer, *asking;
} ob_session;

/* Why a session was ended. */
typedef struct ob_ending {
    ob_session_id id;
    const char *why;
} ob_ending;

enum { OB_KEPT_DEPARTURES = 64 };
enum { OB_HANDLED_SIGNALS = 3 };

struct ob_supervisor {
    struct event_base *loop;
    struct event *listening[OB_MAX_LISTENERS], *listen_again, *signals[OB_HANDLED_SIGNALS];
    ob_listeners listeners;
    ob_link_settings settings;
    const char *driver_path;
    ob_worker_config common;
    ob_serve_options options;
    struct event *tick;
    struct evhttp *http;
    struct ob_http_limiter *http_limiter;
    ob_address metrics_address;
    int metrics_socket;
    struct ob_restart *restart;
    yyjson_mut_doc *inherited_texts;
    bool is_paused;
    bool is_draining;
    int64_t drain_deadline;
    uint64_t sessions_started, refusals, crashes;

    TAILQ_HEAD(, ob_principal) principals; /* the owner first */
    struct {
        struct stat file; /* when it was last read */
        int64_t vanished_at;
        bool is_broken;
        bool is_unfinished; /* for a cause that may pass, so it is read again: it may revoke a key */
    } key_list;

    struct {
        bool is_wanted;
        pid_t worker; /* not positive when there is none */
        int channel;
    } spare;

    TAILQ_HEAD(, ob_handshake) handshakes; /* oldest first */
    size_t handshake_count, max_handshakes;
    ob_crowd crowd;
    int64_t last_complaint;

    struct ob_store_host *store;

    LIST_HEAD(, ob_session) sessions;
    size_t session_count;
    int locks; /* see room.h */
    uint64_t machine_memory;

    ob_ending endings[OB_MAX_SESSIONS]; /* the latest */
    size_t ending_count;

    struct {
        uint64_t number;
        char key[OB_MAX_KEY_NAME + 1];
    } departures[OB_KEPT_DEPARTURES]; /* the latest sessions that moved away */
    size_t departure_count;

    struct {
        bool passed;
        pid_t probe; /* 0 when none is running */
        struct event *answer;
        int64_t finished_at;
        ob_gpu_list served;
    } gpu_check;
};

/* While it is paused, new connections wait in the listeners' queues, and signals are held. */
void ob_supervisor_pause(ob_supervisor *supervisor, bool is_paused);

/* restart.c. False without memory or descriptors. */
bool ob_restart_listen(ob_supervisor *supervisor);

/* False if `child` is no rehearsal. */
bool ob_restart_reap(ob_supervisor *supervisor, pid_t child, int wait_status);
void ob_restart_conclude(const ob_supervisor *supervisor, const ob_bequest *bequest, const char *failure);
void ob_restart_free(ob_supervisor *supervisor);

void ob_inheritance_bequeath(const ob_supervisor *supervisor, ob_bequest_draft *draft);

/* Once the list of keys has been read. After a failure the supervisor must not be freed. */
ob_status ob_inheritance_take(ob_supervisor *supervisor, const ob_bequest *bequest, ob_error *error);

/* Takes over `socket`. */
void ob_handshake_start(ob_supervisor *supervisor, int socket, unsigned scheme);

/* Answers those who asked whether there is a GPU. `problem` is null if there is. */
void ob_handshakes_answer_check(ob_supervisor *supervisor, const char *problem);

/* Looks again at those who wait for one of their key's sessions to end. */
void ob_handshakes_retry(ob_supervisor *supervisor);
void ob_handshakes_dismiss(ob_supervisor *supervisor);
bool ob_handshakes_are_under_way(const ob_supervisor *supervisor);

bool ob_principals_add_owner(ob_supervisor *supervisor, const ob_secret *key);
void ob_principals_free(ob_supervisor *supervisor);

/* The principal that continues a predecessor's. Null without memory. */
ob_principal *ob_principals_inherit(ob_supervisor *supervisor, const ob_principal *earlier);

/* Holds the inherited principals to the list of keys as it is now. */
void ob_principals_take_over(ob_supervisor *supervisor);

/* Reads the list of keys if it has changed. A key whose own entry has a mistake stays as it was. */
ob_status ob_principals_read(ob_supervisor *supervisor, ob_error *error);

/* For a server that starts: deletes the caches of keys that were removed while none ran. */
void ob_principals_clear_away(const ob_supervisor *supervisor);

/* The same as reading, and then ends the sessions of keys that are revoked or have expired. */
void ob_principals_review(ob_supervisor *supervisor);

/* Whose key made `proof`; null if nobody's. The key may have expired. */
ob_principal *ob_principals_identify(ob_supervisor *supervisor, const ob_transcript *transcript, const ob_secret *proof,
                                     ob_greeting_secrets *secrets);

/* Zero if it has none. */
uint64_t ob_principal_host_limit(const ob_supervisor *supervisor, const ob_principal *principal);

/* Brings its accounts' host memory up to date, and returns the sum. */
uint64_t ob_principal_measure_host(const ob_supervisor *supervisor, const ob_principal *principal);

/* The same for each key with a limit. Ends a session of one that is far over. */
void ob_principals_watch_host(ob_supervisor *supervisor);

/* Null, with errno set, on failure. */
ob_account *ob_principal_open_account(const ob_supervisor *supervisor, ob_principal *principal, unsigned *index);
void ob_principal_close_account(ob_principal *principal, ob_account *account);

static inline bool ob_principal_may_see(const ob_principal *asker, const ob_principal *other)
{
    return asker->is_owner || asker == other;
}

/* False without memory. */
bool ob_principal_make_id(const ob_principal *principal, char id[OB_KEY_ID_DIGITS + 1]);
ob_status ob_worker_config_make(const ob_supervisor *supervisor, const ob_principal *principal,
                                ob_worker_config *config, ob_error *error);

/* OB_AGAIN if the key or the server has all the sessions that it may. */
ob_status ob_session_check_room(const ob_supervisor *supervisor, const ob_principal *principal, uint16_t request,
                                ob_error *error);

/* Starts a worker, which waits for its first socket. Null, with `error` filled, on failure. */
ob_session *ob_session_start(ob_supervisor *supervisor, ob_principal *principal, const char *client,
                             const ob_transcript *transcript, const ob_secret *secret, ob_error *error);

/* Adds a copy of `earlier`, whose worker runs already. False without memory. */
bool ob_session_inherit(const ob_session *earlier);

static inline bool ob_session_is_cuda(const ob_session *session)
{
    return session->request == OB_REQUEST_CUDA;
}

/* Gives the worker a copy of `socket`, the connection that began with `greeting`. */
void ob_session_hand_over(ob_supervisor *supervisor, ob_session *session, int socket, const ob_greeting *greeting,
                          const ob_secret *secret);
ob_session *ob_session_find(ob_supervisor *supervisor, const ob_session_id *id);
void ob_session_end(ob_session *session);

/* Ends sessions whose clients live, and tells them `why`, which must last, unless it is null. */
void ob_session_evict(ob_session *session, const char *why);
void ob_sessions_evict(ob_supervisor *supervisor, const ob_principal *principal, const char *why);

/* False if `asker` can see no session of that number. */
bool ob_session_kill(ob_supervisor *supervisor, const ob_principal *asker, uint64_t number);
void ob_session_reaped(ob_supervisor *supervisor, pid_t worker, int wait_status);

/* moves.c: has the session move. Succeeds too if it has just done so. */
ob_status ob_moves_ask(ob_supervisor *supervisor, const ob_principal *asker, uint64_t number, ob_error *error);
void ob_moves_note_end(ob_supervisor *supervisor, const ob_session *session);

/* Whether its client has been cut off for more than a moment. */
bool ob_session_is_disconnected(const ob_supervisor *supervisor, const ob_session *session);

/* For how long a cut session may be kept. */
int64_t ob_disconnected_time_limit(const ob_supervisor *supervisor);

/* Ends the sessions that have been cut for too long, and shares out slots. */
void ob_disconnected_review(ob_supervisor *supervisor);

/* shortage.c: takes one step towards what `asker` lacks. */
ob_room_answer ob_shortage_answer(ob_supervisor *supervisor, const ob_session *asker, const ob_shortage *shortage);

/* The same, if cut sessions have enough of it. */
ob_room_answer ob_disconnected_make_room(ob_supervisor *supervisor, const ob_session *asker,
                                         const ob_shortage *shortage);

/* A slot is one of the sessions that a key may have. A cut session yields its own, and waits for one when it is back.
 */
size_t ob_disconnected_count_slots(const ob_supervisor *supervisor, const ob_principal *principal, bool with_cut);
void ob_disconnected_share_slots(ob_supervisor *supervisor);

/* For a server that has all the workers that it may: ends the one that has been cut for longest. */
void ob_disconnected_free_a_worker(ob_supervisor *supervisor);

/* `why` must last. It is empty for a session of which nothing is known. */
void ob_disconnected_note_end(ob_supervisor *supervisor, const ob_session *session, const char *why);
const char *ob_disconnected_explain(const ob_supervisor *supervisor, const ob_session_id *id);

/* Starts a probe unless one is running. Its result goes to `ob_handshakes_answer_check`. */
void ob_gpu_check_start(ob_supervisor *supervisor);
void ob_gpu_check_stop(ob_supervisor *supervisor);

/* Starts a spare worker if one is wanted. */
void ob_spare_worker_start(ob_supervisor *supervisor);

/* Sends the spare worker its configuration. False if there is none. */
bool ob_spare_worker_take(ob_supervisor *supervisor, const ob_worker_config *config, ob_worker_config_files files,
                          pid_t *worker, int *channel);
void ob_spare_worker_stop(ob_supervisor *supervisor);
void ob_spare_worker_forget(ob_supervisor *supervisor);

/* Gives a new status worker the text for its client. */
void ob_status_send(const ob_supervisor *supervisor, const ob_principal *asker, int channel);
