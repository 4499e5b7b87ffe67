/* Parses and prints a key's terms: its name, expiry and limits. They read the same on the command line and in the list
 * of keys. */
#pragma once

#include <stdio.h>

#include "supervisor/keys/key_list.h"

/* Also makes it lower case, and its underscores dashes. */
ob_status ob_key_terms_set_name(ob_key_terms *key, const char *name, ob_error *error);

enum { OB_KEY_TERMS = 7 }; /* key, expires, gpus, memory, sessions, host-memory and store-memory */

/* The error's message starts with `term` or "unknown". */
ob_status ob_key_terms_set(ob_key_terms *key, const char *term, const char *value, ob_error *error);

/* As a section of the list. */
void ob_key_terms_write(const ob_key_terms *key, FILE *to);

typedef struct ob_time_text {
    char text[32];
} ob_time_text;

/* As in 2030-01-31T12:00:00Z. */
ob_time_text ob_time_format(time_t when);
