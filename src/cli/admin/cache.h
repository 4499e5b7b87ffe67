/* What `outboard serve` and `outboard key revoke` do to the content cache. */
#pragma once

#include "server/core/worker_config.h"

/* Follows the flags, and makes the folder. A server can do without the default one. */
ob_status ob_cache_set_up(ob_cache_config *terms, ob_error *error);

/* Removes all that a key has cached. */
ob_status ob_cache_forget_key(const char *key_id, ob_error *error);
