/* Keeps a server from taking Outboard's client for the driver, as it would when started inside `outboard run`. */
#pragma once

#include <stdbool.h>

/* Whether `path` is a file in the shim folder of any installation of Outboard. */
bool ob_own_shims_include(const char *path);

/* Takes the shim folders off this process's search paths, and the client's variables (the key among them) out of its
 * environment. False without memory. */
bool ob_own_shims_leave_environment(void);
