/* What the kernel says is mapped at an address. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct ob_mappings {
    uintptr_t start, end;
    bool readable, unshared, anonymous; /* true of them all */
} ob_mappings;

/* Describes the whole mappings that [start, end) touches. False if part of it is not mapped. */
bool ob_mappings_find(uintptr_t start, uintptr_t end, ob_mappings *found);
