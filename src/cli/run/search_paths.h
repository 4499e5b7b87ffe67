/* The variables that make a program find the shims, and what `outboard run` and `outboard env` add to each. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct ob_search_path {
    const char *variable;
    char entry[PATH_MAX + 64];
    bool goes_last;
    const char *when_unset; /* what the variable then stands for, or null */
} ob_search_path;

typedef struct ob_search_paths {
    size_t count;
    ob_search_path all[4];
} ob_search_paths;

/* `prefix` is from `ob_find_installation`. */
void ob_search_paths_list(const char *prefix, ob_search_paths *paths);

/* The entry joined with `rest`, which may be null, unless it is in its place there. Null when out of memory; the caller
 * frees it. */
char *ob_search_path_join(const ob_search_path *path, const char *rest);
