/* Text that a person has typed, and the bytes of a file that an editor has saved it in. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* The room that the text of `size` bytes may need: UTF-16 can grow by half. */
#define OB_TEXT_CAPACITY(size) ((size) / 2 * 3 + 2)

/* A file that starts with UTF-16's byte-order mark, as Windows PowerShell's do, becomes UTF-8. Any other is taken as it
 * is, since a path on Linux may hold any bytes. Ends the text with a zero. If the UTF-16 is damaged, it returns false,
 * and gives the text before that place. */
bool ob_text_decode(const void *bytes, size_t size, char *text, size_t *length);

/* How many bytes of white space `text` starts with. That includes what editors and web pages leave unseen: Ctrl-Z, a
 * byte-order mark, and the zero-width, no-break and wide spaces. */
size_t ob_text_span_spaces(const char *text);
