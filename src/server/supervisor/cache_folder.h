/* The folder of the content cache, which holds a folder for each key. */
#pragma once

#include <dirent.h>

#include "server/grant.h"

/* Puts in `path` the folder inside `chosen`, or for null, inside the user's own cache folder. */
ob_status ob_cache_folder_locate(const char *chosen, char path[PATH_MAX], ob_error *error);

/* Makes it, and turns `path` into its real path. Removes what keys have left that were not used for a month. */
ob_status ob_cache_folder_prepare(char path[PATH_MAX], ob_error *error);

/* Narrows a grant that has its key's id to that key's folder, which this makes. A session goes without if that fails.
 * False if the other keys' folders cannot be hidden. */
bool ob_cache_folder_grant(ob_grant *grant, ob_error *error);

/* The name of the next key's folder in a listing, or null. */
const char *ob_cache_folder_next_key(DIR *listing);

/* Removes what a key's folder holds beside its shelf. */
void ob_cache_folder_remove_answers(int folder, const char *key);
