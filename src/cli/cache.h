/* The options of `outboard serve` that concern the content cache. */
#pragma once

#include "server/core/grant.h"

/* As given, or null. */
typedef struct ob_cache_options {
    const char *folder, *limit, *name, *off;
} ob_cache_options;

// clang-format off
#define OB_CACHE_DIR_OPTION(folder) \
    {"--cache-dir", "FOLDER", "where modules and uploads are kept; default: ~/.cache/outboard", &(folder)}
#define OB_CACHE_OPTIONS(cache) \
    OB_CACHE_DIR_OPTION((cache).folder), \
    {"--cache-limit", "SIZE", "of each key's cache; default: 32G", &(cache).limit}, \
    {"--cache-as", "NAME", "file the owner's cache under this name, so that it outlasts the key", &(cache).name}, \
    {"--no-cache", NULL, "keep nothing between sessions", &(cache).off}
// clang-format on

/* Makes the folder. A server can do without the default one. */
ob_status ob_cache_set_up(const ob_cache_options *options, ob_cache_terms *terms, ob_error *error);

/* Removes all that a key has cached. `folder` is what --cache-dir gave, or null. */
ob_status ob_cache_forget_key(const char *folder, const char *key_id, ob_error *error);
