/* Public structs that begin with their own size, so that a program and a library of different releases can share them.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/compiler.h"

enum { OB_LARGEST_SIZED = 4096 };

/* For a struct's size in the release that brought it, which callers may give for ever. */
#define OB_SIZE_THROUGH(type, last_field) (offsetof(type, last_field) + sizeof(__typeof__(((type *)0)->last_field)))

static inline size_t ob_sized_size(const void *given)
{
    return *(const size_t *)given;
}

/* The other functions take only a struct that has passed this. */
static inline bool ob_sized_is_valid(const void *given, size_t first_size)
{
    return ob_sized_size(given) >= first_size && ob_sized_size(given) <= OB_LARGEST_SIZED;
}

/* Whether it sets a field beyond those of this release. */
static inline bool ob_sized_sets_more(const void *given, size_t own_size)
{
    for (size_t i = own_size; i < ob_sized_size(given); i++)
        if (((const uint8_t *)given)[i] != 0)
            return true;
    return false;
}

/* Both copy the fields that the two have, and zero the rest. */
static inline void ob_sized_read(void *own, size_t own_size, const void *given)
{
    memset(own, 0, own_size);
    memcpy(own, given, ob_min(own_size, ob_sized_size(given)));
}

static inline void ob_sized_write(void *given, const void *own, size_t own_size)
{
    size_t size = ob_sized_size(given);
    memset(given, 0, size);
    memcpy(given, own, ob_min(own_size, size));
    *(size_t *)given = size;
}
