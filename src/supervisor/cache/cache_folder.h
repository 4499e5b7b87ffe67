/* The folder of the content cache, which holds a folder for each key. docs/internals/cache.md says what is in those. */
#pragma once

#include <dirent.h>

#include "server/core/worker_config.h"

/* Puts in `path` the folder inside `chosen`, or for null, inside the user's own cache folder. */
ob_status ob_cache_folder_locate(const char *chosen, char path[PATH_MAX], ob_error *error);

/* Makes it, and turns `path` into its real path. */
ob_status ob_cache_folder_prepare(char path[PATH_MAX], ob_error *error);

/* Removes the folders of keys that were not used for a month, and entries that were stored unencrypted. */
void ob_cache_folder_tidy(const char *path);

/* The name of the next key's folder in a listing, or null. */
const char *ob_cache_folder_next_key(DIR *listing);

/* Removes what a key has cached beside its disk cache. Its sessions go on. */
void ob_cache_folder_clear_rest(const char *path, const char *key);

/* Removes all that a key has cached. False, with errno set, if something is left. */
bool ob_cache_folder_remove_key(const char *path, const char *key);

/* Deletes about `bytes` of entries, of any key, least recently used first, if they lie on the file system of the open
 * folder `needy`. Workers then store nothing for a minute. Returns how many bytes it freed, and never waits for one. */
uint64_t ob_cache_folder_give_way(const ob_cache_config *cache, int needy, uint64_t bytes);
