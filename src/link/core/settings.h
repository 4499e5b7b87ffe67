/* How a link is tuned. All zeroes is the default, which needs no tuning. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

enum { OB_MAX_BULK_LANES = 16, OB_NO_BULK_LANES = -1, OB_MAX_SETTING = 256 };

/* Plain data, so that it can be sent to another process. Lists are separated by commas. */
typedef struct ob_link_settings {
    int bulk_lanes;             /* connections for large messages; 0: by the number of cores; or OB_NO_BULK_LANES */
    int socket_buffer;          /* bytes each way; 0: the kernel adapts it */
    int64_t grace;              /* nanoseconds for which a cut link waits to be resumed; 0: ten minutes */
    int64_t silence;            /* nanoseconds within which a dead path is noticed; 0: ten seconds */
    uint64_t key_lifetime;      /* TLS records sent under one key; 0: as many as is safe */
    bool unencrypted;           /* no TLS; both ends must say so. Peers still prove that they hold the key */
    char bind[OB_MAX_SETTING];  /* local addresses or interface names to dial from; lanes take them in turn */
    char paths[OB_MAX_SETTING]; /* further addresses of the same peer; lanes take them in turn */
    char cpus[OB_MAX_SETTING];  /* as in "0-3,8"; the lanes' threads take them in turn */
} ob_link_settings;

/* Sets one from a user's text. `name` is lanes, socket-buffer, grace, bind, paths or cpus; `origin` names the flag or
 * variable in the error. */
ob_status ob_link_settings_parse(ob_link_settings *settings, const char *name, const char *text, const char *origin,
                                 ob_error *error);

size_t ob_list_length(const char *list);

/* Copies entry `index`, counted round and round, to `entry` (OB_MAX_SETTING bytes). An empty list gives "". */
void ob_list_pick(const char *list, size_t index, char *entry);

/* Pins the calling thread to the `index`th of `settings->cpus`, if there are any. */
void ob_link_settings_pin(const ob_link_settings *settings, size_t index);
