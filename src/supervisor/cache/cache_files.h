/* Paths, small files and removing folders, for the caches. Workers can write there, so no link is followed and no pipe
 * waited for. */
#pragma once

#include <limits.h>
#include <stdbool.h>

/* "FOLDER/NAME"; empty if that is too long. */
typedef struct ob_path {
    char text[PATH_MAX];
} ob_path;

ob_path ob_path_join(const char *folder, const char *name);

/* These remove all that is under `path`, and the second that too. True if it is gone; else errno says why. */
bool ob_empty_tree(const char *path);
bool ob_remove_tree(const char *path);

/* A note is a file that holds one path. Reading gives an empty one if there is none. */
ob_path ob_note_read(const char *folder, const char *name);
bool ob_note_write(const char *folder, const char *name, const char *text);
