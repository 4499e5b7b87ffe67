/* The settings of a process whose environment `outboard run` has not prepared: an IDE's, cron's, or a child's whose
 * parent has cleaned it. */
#pragma once

#include "base/error.h"

/* From now on, `ob_environment_get` gives those of the enclosing job, or else of the settings file, for the variables
 * that are unset. The environment itself is not changed. After one success, later calls do nothing. */
ob_status ob_fallback_load(ob_error *error);
