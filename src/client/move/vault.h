/* A file without a name that keeps a session's records while it has no server. They are encrypted and authenticated,
 * under a key that only this process's memory has. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef struct ob_vault ob_vault;

ob_status ob_vault_open(ob_vault **vault, ob_error *error);
void ob_vault_close(ob_vault *vault); /* or null */

ob_status ob_vault_add(ob_vault *vault, const void *record, size_t size, ob_error *error);

/* Where the next record lies. All zeroes is the start. */
typedef struct ob_vault_cursor {
    uint64_t number, offset;
} ob_vault_cursor;

/* The record lasts until the next call. OB_AGAIN: there are no more. OB_DENIED: the file is damaged. */
ob_status ob_vault_read(ob_vault *vault, ob_vault_cursor *cursor, const void **record, size_t *size, ob_error *error);
