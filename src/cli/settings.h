/* Sets the options that no flag has, from variables and the settings file. See docs/reference/settings.md. */
#pragma once

#include <stdbool.h>

#include "cli/options.h"

/* The stronger comes later. */
typedef enum ob_source { OB_SOURCE_FILE, OB_SOURCE_VARIABLE, OB_SOURCE_FLAG } ob_source;

/* `given` says for each option whether a flag has set it. `path` is that of `--settings`, or null. Warns of unknown
 * variables. The values last as long as the process. */
ob_status ob_settings_apply(const ob_usage *usage, const bool *given, const char *path, ob_error *error);

/* Where the value of an option that has one came from. */
ob_source ob_settings_source(const char *flag);

/* The variable or the line that set the flag named by the first `length` bytes of `flag`, or null. */
const char *ob_settings_origin(const char *flag, size_t length);
