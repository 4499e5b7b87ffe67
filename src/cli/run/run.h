/* `outboard run`: checks the servers, sets up the environment that makes a program load the shims, and runs it. */
#pragma once

#include "base/error.h"

/* Finds the folder above the executable's, and checks that the client library is there. `prefix` holds PATH_MAX. */
ob_status ob_find_installation(char *prefix, ob_error *error);
