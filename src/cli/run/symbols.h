/* Names the function at an offset in an executable or a library. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* From the file's symbol table, or else its exports. C++ names are demangled, and lose their parameters. Leaves `name`
 * empty if there is none. */
void ob_symbol_find(const char *path, uint64_t offset, char *name, size_t capacity);
