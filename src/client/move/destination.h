/* Where a session that moves is going: a worker on a standby, or a file while no standby is up. */
#pragma once

#include "client/move/vault.h"
#include "client/session/session.h"
#include "protocol/cuda/move.h"

typedef struct ob_destination {
    ob_job_connection connection; /* without a link until it is opened */
    ob_operations operations;     /* compared with the worker's */
    ob_move_route route;
    ob_vault *file;
    ob_buffer holdings; /* of its cache, as in OB_MOVE_HOLDINGS */
    bool is_spoilt;     /* the attempt has failed in a way that another may not */
    unsigned reached;   /* rounds that the worker has taken in */
    int64_t connected_at;
} ob_destination;

/* Starts a worker on `server` that waits for the session's records. */
ob_status ob_destination_open(ob_destination *to, const ob_address *server, const ob_key *key, ob_window window,
                              uint64_t yard, bool uses_cache, ob_error *error);
ob_status ob_destination_open_file(ob_destination *to, ob_error *error);

/* A file takes only records. */
ob_status ob_destination_send(ob_destination *to, ob_move_message what, const void *body, size_t size, ob_error *error);

/* Reads what the worker has said, without waiting. Fails if it has given up or is out of reach. */
ob_status ob_destination_listen(ob_destination *to, ob_error *error);

/* Sends all that is in the file of `from`, and waits until the worker has it. OB_DENIED: the file is damaged. */
ob_status ob_destination_pour(const ob_destination *from, ob_destination *to, ob_error *error);

void ob_destination_close(ob_destination *to);
