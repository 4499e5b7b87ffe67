/* Gives each key its own cache folders, and removes those of keys that have gone. Several servers may share a cache, so
 * each key's folder has a note of the list of keys that it is in. */
#pragma once

#include "supervisor/supervisor.h"

/* Narrows a configuration that has its key's id to that key's caches, which this makes. A session goes without if that
 * fails. False if the other keys' folders cannot be hidden. */
bool ob_key_caches_config(const ob_supervisor *supervisor, ob_worker_config *config, ob_error *error);

/* Removes the caches of keys that this server's list once had, and that it holds no longer. */
void ob_key_caches_review(const ob_supervisor *supervisor);
