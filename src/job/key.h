/* The key that a server shares with its clients: 64 hexadecimal digits, in a file or in OUTBOARD_KEY. */
#pragma once

#include <limits.h>

#include "base/error.h"
#include "link/core/crypto.h"

enum { OB_KEY_DIGITS = 2 * sizeof(ob_secret) };

typedef struct ob_key {
    ob_secret secret;
    char path[PATH_MAX]; /* empty when the key came from OUTBOARD_KEY */
    bool is_new;         /* this process made the file */
} ob_key;

typedef struct ob_key_text {
    char text[OB_KEY_DIGITS + 1];
} ob_key_text;

/* Takes the first of: `path` (may be null), OUTBOARD_KEY, OUTBOARD_KEY_FILE, the user's default key file. */
ob_status ob_key_load(const char *path, ob_key *key, ob_error *error);

/* The same, unless `digits` is not null: then that is the key. */
ob_status ob_key_load_given(const char *digits, const char *path, ob_key *key, ob_error *error);

/* As `ob_key_load`, but first makes the file if it does not exist. */
ob_status ob_key_load_or_create(const char *path, ob_key *key, ob_error *error);

/* The file's path or the variable's name, for messages. */
const char *ob_key_origin(const ob_key *key);

ob_key_text ob_key_format(const ob_secret *secret);
bool ob_key_parse(const char *text, size_t size, ob_secret *secret);

/* Logs a warning if other users can read or change this file of keys. */
void ob_key_warn_if_exposed(const char *path);

/* Sets only `key->path`, to where `ob_key_load` would look. */
ob_status ob_key_locate(const char *path, ob_key *key, ob_error *error);

/* Makes them private to this user. `path` is changed meanwhile. False if the disk is full; any other failure
 * shows when `path` is used. */
bool ob_key_make_parent_folders(char *path);
