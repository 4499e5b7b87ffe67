/* What the kernel says is mapped at an address. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ob_mappings {
    uintptr_t start, end;
    bool readable, writable, unshared, anonymous; /* true of them all */
} ob_mappings;

/* Describes the whole mappings that [start, end) touches. False if part of it is not mapped. */
bool ob_mappings_find(uintptr_t start, uintptr_t end, ob_mappings *found);

/* Whether every page that [start, end) touches is mapped. Far quicker. */
bool ob_pages_mapped(uintptr_t start, uintptr_t end);

size_t ob_page_size(void);
