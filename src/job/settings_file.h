/* Parses the text of a settings file, or of a list of keys. It knows no names and touches no file, so any bytes may be
 * given to it. */
#pragma once

#include "base/error.h"
#include "base/text.h"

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
    char text[OB_TEXT_CAPACITY(OB_MAX_SETTINGS_FILE)]; /* the strings point here */
} ob_settings_file;

/* Puts the text of `bytes` in `file->text`, with one \n for each line's end. Parsing starts with this. */
ob_status ob_settings_file_decode(const void *bytes, size_t size, const char *path, ob_settings_file *file,
                                  ob_error *error);

typedef enum ob_settings_line {
    OB_SETTINGS_NOTHING, /* blank, or a comment */
    OB_SETTINGS_SECTION,
    OB_SETTINGS_SETTING,
    OB_SETTINGS_BAD_SECTION, /* a mistake that was meant to start the section which it seems to name */
    OB_SETTINGS_BAD_LINE,
    OB_SETTINGS_CURLY_QUOTES, /* a mistake too, but its name and value have been read */
} ob_settings_line;

#define OB_CURLY_QUOTES_ADVICE                                                                                         \
    "the value starts with a curly quote; use \" in its place, or around the value to keep it"

/* Cuts the next decoded line into the strings of `setting`, which keeps the section and counts the lines. */
ob_settings_line ob_settings_file_read_line(char *line, ob_setting *setting);

/* For a setting named "version". */
ob_status ob_settings_file_check_version(const ob_setting *setting, const char *path, ob_error *error);

/* `path` is only for messages. */
ob_status ob_settings_file_parse(const void *bytes, size_t size, const char *path, ob_settings_file *file,
                                 ob_error *error);
