/* Finds the settings file and a command's lines in it, in the same way for the command and for the shims. */
#pragma once

#include <limits.h>

#include "job/settings_file.h"

enum { OB_MAX_VARIABLE_NAME = 128 };

typedef struct ob_variable_name {
    char text[OB_MAX_VARIABLE_NAME];
} ob_variable_name;

/* OUTBOARD_KEY_FILE for "key-file". */
ob_variable_name ob_setting_variable(const char *name);

/* The switches of `outboard run` that reach the shims through their variables. It ends with null. */
extern const char *const ob_shim_switches[];

/* Reads the file in `flag` (may be null), or else in OUTBOARD_SETTINGS, or else the default one. That may be missing,
 * as is usual, and leaves `file` empty. */
ob_status ob_settings_load(const char *flag, char path[PATH_MAX], ob_settings_file *file, ob_error *error);

/* The line in the narrowest section that applies, or null. */
const ob_setting *ob_settings_find(const ob_settings_file *file, const char *command, const char *name);

/* `origin` names the line, for messages. */
ob_status ob_setting_read_switch(const ob_setting *line, const char *origin, bool *is_on, ob_error *error);
