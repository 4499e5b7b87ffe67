/* A preloaded library that makes one of Outboard's calls to the C library fail. docs/internals/stress-tests.md has the
 * method. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* What a function runs out of. A lasting fault fails every function of its kind. */
typedef enum resource { NOTHING, MEMORY, PROCESSES, DESCRIPTORS, DISK } resource;

/* Whether this call, which is to return to `caller`, must fail. Keeps errno. */
bool injector_strikes(const char *function, resource needed, const void *caller);
