/* What others need to know of the store's directory. */
#pragma once

#include <limits.h>

#include "store/tensor.h"

/* Makes it if need be, and locks it until the descriptor is closed. -1 on failure. */
int ob_folder_take(const char *directory, ob_failure *failure);

/* Puts in `path` the folder that has all of a key's saved spaces. False if it has none. */
bool ob_folder_find_key(const char *directory, const char *key_id, char path[PATH_MAX], size_t *spaces,
                        uint64_t *bytes);
