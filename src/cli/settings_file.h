/* The text of a settings file. It knows no names and touches no file, so any bytes may be given to it. */
#pragma once

#include "base/error.h"

enum { OB_MAX_SETTINGS_FILE = 64 << 10, OB_MAX_SETTINGS = 512 };

typedef struct ob_setting {
    const char *section; /* in lower case, with single spaces; empty before the first */
    const char *name;    /* as its flag, without the leading dashes */
    const char *value;   /* null if the name stands alone */
    unsigned line;
} ob_setting;

typedef struct ob_settings_file {
    size_t count;
    ob_setting settings[OB_MAX_SETTINGS];
    char text[OB_MAX_SETTINGS_FILE / 2 * 3 + 1]; /* the strings point here; UTF-16 may grow by half */
} ob_settings_file;

/* Makes `bytes` plain UTF-8 in `file->text`, with one \n for each line's end. Parsing starts with this. */
ob_status ob_settings_file_decode(const void *bytes, size_t size, const char *path, ob_settings_file *file,
                                  ob_error *error);

typedef enum ob_settings_line {
    OB_SETTINGS_NOTHING, /* blank, or a comment */
    OB_SETTINGS_SECTION,
    OB_SETTINGS_SETTING,
    OB_SETTINGS_BAD_SECTION, /* a mistake that was meant to start the section which it seems to name */
    OB_SETTINGS_BAD_LINE,
} ob_settings_line;

/* Cuts the next decoded line into the strings of `setting`, which keeps the section and counts the lines. */
ob_settings_line ob_settings_file_read_line(char *line, ob_setting *setting);

/* For a setting named "version". */
ob_status ob_settings_file_check_version(const ob_setting *setting, const char *path, ob_error *error);

/* `path` is only for messages. */
ob_status ob_settings_file_parse(const void *bytes, size_t size, const char *path, ob_settings_file *file,
                                 ob_error *error);
