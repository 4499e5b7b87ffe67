/* The worker's environment variables, which are how the driver takes a client's settings. */
#pragma once

#include <stdbool.h>

/* As setenv, but other threads may be in getenv meanwhile: the link's are running before a client says what it wants.
 * False when out of memory. */
bool ob_environment_set(const char *name, const char *value);
