/* The client's side of the greeting. */
#pragma once

#include "link/engine.h"
#include "link/greeting.h"

/* All that is needed to speak of one session to its server later. */
typedef struct ob_pass {
    ob_address server;
    ob_session_id id;
    ob_secret secret;
} ob_pass;

/* One attempt to reach a server. */
typedef struct ob_dialing {
    const ob_address *server;
    const ob_link_settings *settings;
    const ob_secret *key;
    const char *key_origin; /* for messages */
    uint16_t request;
    uint8_t lane;
    ob_session_id session;
    size_t route; /* which of `settings->bind` to use */
    int64_t deadline;
    ob_error *error;

    /* What came of it. */
    bool nobody_listens;
    bool was_cut;
    ob_outcome outcome; /* 0 without a verdict */
    char reason[OB_MAX_REASON];
    int socket;
    ob_transcript transcript;
    ob_greeting_secrets secrets;
} ob_dialing;

/* For a request that only has a verdict, which may take `extra_time` beyond the deadline. */
ob_status ob_dialing_ask(ob_dialing *dialing, int64_t extra_time);

/* For a request that starts a session. `pass` may be null. */
ob_status ob_dialing_open_link(ob_dialing *dialing, ob_link **link, ob_pass *pass);

struct ob_wire;
ob_status ob_dialing_connect(ob_dialing *dialing, struct ob_wire **wire);
