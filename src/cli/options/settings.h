/* Sets the options that no flag has, from variables and the settings file. See docs/reference/settings.md. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "cli/options/flags.h"

/* The stronger comes later. */
typedef enum ob_source { OB_SOURCE_FILE, OB_SOURCE_VARIABLE, OB_SOURCE_FLAG } ob_source;

/* Fills in the command's values in `ob_flags` that are still null. Warns of unknown variables. */
ob_status ob_settings_apply(const char *command, ob_error *error);

/* For `run`, `doctor` and `env`: puts in the environment the flags that the shims read, and checks their values. */
ob_status ob_settings_export(const char *command, ob_error *error);
bool ob_settings_is_exported(const ob_option *option);

/* Where the value of an option that has one came from. */
ob_source ob_settings_source(const char *flag);

/* The variable or the line that set the flag named by the first `length` bytes of `flag`, or null. */
const char *ob_settings_origin(const char *flag, size_t length);
