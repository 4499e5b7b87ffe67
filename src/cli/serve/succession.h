/* A restart, as the starting `outboard serve` sees it. With a bequest it is a successor, which exits only by executing
 * its predecessor again until it has taken over. */
#pragma once

#include "job/key.h"
#include "supervisor/supervisor.h"

typedef struct ob_succession {
    ob_invocation invocation;
    const ob_bequest *bequest; /* null for a fresh start */
    const char *failure;       /* for a predecessor that is back: why its successor gave up */
    bool is_rehearsal;
} ob_succession;

/* Before anything changes the environment. Parses the options, and exits on a mistake. */
const ob_succession *ob_succession_begin(char **arguments, bool is_rehearsal);

ob_status ob_succession_load_key(ob_key *key, ob_error *error);

/* Takes the predecessor's socket for `address` from its `list`, or else makes one. */
ob_status ob_succession_listen(const char *list, ob_address *address, const ob_link_settings *settings, int *socket,
                               ob_error *error);

/* Ends a rehearsal, which has passed if `error` is null, or a successor that has failed. The supervisor is not freed,
 * which would end the sessions. */
_Noreturn void ob_succession_leave(const ob_listeners *listeners, const ob_error *error);

/* From here on there is no way back. */
void ob_succession_complete(ob_supervisor *supervisor);
