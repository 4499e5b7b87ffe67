/* Finds the name that a mistyped one was meant to be. */
#pragma once

#include <stddef.h>

enum { OB_MAX_NAME = 64 };

/* Set `typed`, and leave the rest zero. */
typedef struct ob_nearest {
    const char *typed;
    char name[OB_MAX_NAME]; /* the best so far; the first of equals */
    size_t distance;
} ob_nearest;

void ob_nearest_offer(ob_nearest *nearest, const char *name);
