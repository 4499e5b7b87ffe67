/* Reads and edits the list of keys: the file with the keys that a server takes beside its owner's. It has the syntax of
 * a settings file, with a section for each key. */
#pragma once

#include "cli/keys/key_list_text.h"
#include "job/key.h"

/* `flag` may be null. `path` has PATH_MAX bytes. */
ob_status ob_key_list_locate(const char *flag, const ob_key *owner, char *path, ob_error *error);

ob_status ob_key_list_read(const char *path, ob_key_list *list, ob_error *error);

typedef struct ob_key_revocation {
    ob_key_removal removal;
    ob_key_trace trace; /* of the key, in what is left */
    ob_error mistake;   /* the first in what is left, if any */
} ob_key_revocation;

/* Both keep the rest of the file, comments included, and replace it in one step. A mistake in it stops only the first.
 */
ob_status ob_key_list_add(const char *path, const ob_key_terms *key, ob_error *error);
ob_status ob_key_list_remove(const char *path, const char *name, ob_key_revocation *done, ob_error *error);
