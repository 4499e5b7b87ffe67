/* The folder in which the driver keeps the kernels that it compiles from PTX, one for each key. The driver does not
 * encrypt them, so the folder is in memory. `key_folder` is the key's folder in the content cache, which has a note of
 * the place. */
#pragma once

#include "supervisor/cache/cache_files.h"

/* Makes it if need be. Empty if there can be none. */
ob_path ob_jit_cache_open(const char *key_folder);

/* Leaves an empty folder if a worker is using it. False, with errno set, if more is left. */
bool ob_jit_cache_remove(const char *key_folder);
bool ob_jit_cache_exists(const char *key_folder);

/* For a server that starts: bounds each cache's size, and removes those that are abandoned or on disk. */
void ob_jit_caches_set_up(void);
