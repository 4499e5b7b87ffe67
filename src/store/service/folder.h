/* The store's directory (--store-dir), as far as the supervisor needs it: taking it, and finding a key's files. */
#pragma once

#include <limits.h>

#include "store/tensor.h"

/* Makes it if need be, and locks it until the descriptor is closed. -1 on failure. */
int ob_folder_take(const char *directory, ob_failure *failure);

/* Puts in `path` the folder that has all of a key's saved spaces. False if it has none. */
bool ob_folder_find_key(const char *directory, const char *key_id, char path[PATH_MAX], size_t *spaces,
                        uint64_t *bytes);
