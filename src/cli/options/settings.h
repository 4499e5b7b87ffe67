/* Sets the options that no flag has, from variables and the settings file. See docs/reference/settings.md. */
#pragma once

#include "base/error.h"

/* The stronger comes later. */
typedef enum ob_source { OB_SOURCE_FILE, OB_SOURCE_VARIABLE, OB_SOURCE_FLAG } ob_source;

/* Fills in the command's values in `ob_flags` that are still null. Warns of unknown variables. */
ob_status ob_settings_apply(const char *command, ob_error *error);

/* For `run` and `doctor`: puts in the environment the flags that the shims read, and checks their values. */
ob_status ob_settings_export(const char *command, ob_error *error);

/* Where the value of an option that has one came from. */
ob_source ob_settings_source(const char *flag);

/* The variable or the line that set the flag named by the first `length` bytes of `flag`, or null. */
const char *ob_settings_origin(const char *flag, size_t length);
