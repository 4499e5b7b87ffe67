/* Files as memory, so that tensors go between them and the link with no copy. A failure ends the process. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* All of a file, a pipe or "-", until the process ends. */
uint8_t *ob_input_map(const char *path, size_t *size);

/* Room for the `size` bytes of a new file, or of "-". One at a time. The space is claimed at once, and a regular file
 * is replaced whole or not at all. `key_file` is the flag's value: that file is never replaced. */
uint8_t *ob_draft_open(const char *path, size_t size, const char *key_file);
void ob_draft_commit(void);

/* Async-signal-safe, and harmless with no draft. */
void ob_draft_discard(void);
