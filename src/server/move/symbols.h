/* What a module's image says of the state that its kernels can keep. The driver lists a module's functions, but not
 * its variables. */
#pragma once

#include "protocol/fat_binary.h"
#include "server/handover/record.h"

typedef struct ob_symbols {
    ob_draft variables;   /* names, as wire blocks with their NULs; perhaps some twice, and some that are not there */
    bool has_managed;     /* some may be __managed__ */
    const char *obstacle; /* what it has that cannot move, or null */
} ob_symbols;

/* Adds what `size` bytes of any kind say. */
void ob_symbols_read(ob_symbols *symbols, const void *image, size_t size, const ob_code_targets *targets);
