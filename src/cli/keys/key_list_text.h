/* Parses the text of a list of keys, and removes entries from it. An entry is a key's section. A mistake spoils the
 * entry that it is in, and no other. */
#pragma once

#include <stdio.h>

#include "supervisor/keys/key_list.h"

/* `text` is decoded. Fills in `list` whatever the status; `error` is about the first mistake. OB_VERSION: the format is
 * a later one. `path` is only for messages. */
ob_status ob_key_list_parse(const char *text, const char *path, ob_key_list *list, ob_error *error);

typedef struct ob_key_removal {
    bool was_found, has_secret;
    ob_secret secret;
    bool has_left_other_keys; /* the entry had more than one: the others may be somebody else's, and became comments */
} ob_key_removal;

/* Writes `text` without the entry `name`. Comments that follow its last setting are the next one's. */
ob_key_removal ob_key_list_copy_without(const char *text, const char *name, FILE *to);
