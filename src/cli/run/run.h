#pragma once

#include "base/error.h"

/* Finds the folder above the executable's, and checks that the client library is there. `prefix` holds PATH_MAX. */
ob_status ob_find_installation(char *prefix, ob_error *error);
