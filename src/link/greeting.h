/* What a client and the supervisor say before TLS starts. Everything has a fixed size. See docs/internals/link.md.
 *
 *     client                        supervisor
 *     greeting                  ->
 *                               <-  greeting, with a fresh session id
 *     proof, first TLS flight   ->
 *                               <-  verdict; a worker takes the socket and answers the TLS flight
 */
#pragma once

#include <string.h>

#include "link/core/crypto.h"
#include "link/core/settings.h"

/* Covers everything that crosses the wire: raise it with any change that an older peer would misread. */
enum { OB_PROTOCOL_VERSION = 2 };

typedef enum ob_request {
    OB_REQUEST_CUDA = 1,
    OB_REQUEST_NVML = 2,
    OB_REQUEST_SMI = 3,     /* run nvidia-smi */
    OB_REQUEST_CHECK = 4,   /* is the key right, and is there a GPU? Needs no worker */
    OB_REQUEST_END = 5,     /* the client of `session` has died. Proved with that session's secret, not the key */
    OB_REQUEST_STATUS = 12, /* the sessions that this key may see, as one message of JSON */
    OB_REQUEST_KILL = 13,   /* end the session whose number is in the first 8 bytes of `session`. Needs no worker */
    OB_REQUEST_STOP = 14,   /* the job has ended for which `--via` started this server. Needs no worker */
    OB_REQUEST_JOIN = 16,   /* a new connection for `lane` of `session`. Proved with that session's secret too */
    OB_REQUEST_LINK = 17,   /* a link to an acceptor */
    OB_REQUEST_STORE = 18,  /* a link to the tensor store */
    OB_REQUEST_MOVE = 19,   /* as OB_REQUEST_KILL, but have it move to its standby */
    OB_REQUEST_FEED = 20,   /* a link to a worker, from the one that it replaces: see ob_feed_secret */
} ob_request;

/* What proves an OB_REQUEST_FEED. It gives away nothing of the session's own secret. False when out of memory. */
static inline bool ob_feed_secret(const ob_secret *session, ob_secret *derived)
{
    return ob_secret_derive(session, "feed", sizeof "feed", derived);
}

typedef struct ob_session_id {
    uint8_t bytes[16];
} ob_session_id;

/* The `session` of an OB_REQUEST_FEED. It is a hash, so that whoever has a worker dial chooses no byte that it sends.
 */
static inline bool ob_feed_name(const ob_secret *feed_secret, ob_session_id *name)
{
    ob_secret hash = {0};
    bool is_made = ob_secret_derive(feed_secret, "name", sizeof "name", &hash);
    memcpy(name, &hash, sizeof *name);
    return is_made;
}

/* Every version starts with the same magic and version fields, in a greeting of the same size. */
typedef struct ob_greeting {
    char magic[8];
    uint32_t version;
    uint16_t request;
    uint8_t lane;
    uint8_t scheme : 7, unencrypted : 1;
    ob_session_id session;
    uint8_t nonce[32];
} ob_greeting;

/* Both greetings. Each secret of a connection is derived from them, so none can be replayed or altered. */
typedef struct ob_transcript {
    ob_greeting client, server;
} ob_transcript;

typedef enum ob_outcome {
    OB_OUTCOME_ACCEPTED = 1,
    OB_OUTCOME_WRONG_KEY = 2,
    OB_OUTCOME_NO_GPU = 3,
    OB_OUTCOME_REFUSED = 4,
    OB_OUTCOME_NO_SESSION = 5,
} ob_outcome;

enum { OB_MAX_REASON = 380 };

typedef struct ob_verdict {
    uint32_t outcome;
    char reason[OB_MAX_REASON]; /* the cause and the cure, for NO_GPU and REFUSED; for NO_SESSION, any cause */
    ob_secret proof;            /* for ACCEPTED: that the server holds the key too */
} ob_verdict;

typedef struct ob_greeting_secrets {
    ob_secret client_proof, server_proof;
    ob_secret session; /* the pre-shared key of this connection's TLS; never sent. The first is the session's secret */
} ob_greeting_secrets;

/* How long the supervisor lets its driver take to start. A machine with many GPUs needs several seconds. */
enum { OB_DRIVER_START_SECONDS = 30 };

/* False if the system has no random bytes to give. */
bool ob_greeting_make(uint16_t request, ob_greeting *greeting);

/* Whether the first `size` bytes of `greeting` could have come from some version of Outboard. */
bool ob_greeting_is_ours(const ob_greeting *greeting, size_t size);

bool ob_greeting_derive(const ob_transcript *transcript, const ob_secret *key, ob_greeting_secrets *secrets);

/* Derives `secrets`, and says whether the client's `proof` is the right one. */
bool ob_greeting_check(const ob_transcript *transcript, const ob_secret *key, const ob_secret *proof,
                       ob_greeting_secrets *secrets);

/* Why a listener with these properties cannot give the client a connection, or null. */
const char *ob_greeting_find_mismatch(const ob_greeting *greeting, unsigned scheme, bool unencrypted);

ob_verdict ob_verdict_make(ob_outcome outcome, const char *reason, const ob_greeting_secrets *secrets);
