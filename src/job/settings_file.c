#include "job/settings_file.h"

#include <stdbool.h>
#include <string.h>
#include <strings.h>

#define FORMAT_VERSION "1"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"

static char *skip_spaces(char *text)
{
    return text + ob_text_span_spaces(text);
}

static char *skip_prefix(char *text, const char *prefix)
{
    return strncasecmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : text;
}

static bool is_at_end(char *text)
{
    text = skip_spaces(text);
    return *text == '\0' || *text == '#' || *text == ';';
}

/* Lower case, dashes for underscores, and single spaces between words. */
static char *normalize(char *text)
{
    char *to = text;
    for (char *from = skip_spaces(text); *from != '\0';) {
        char *next = skip_spaces(from);
        if (next == from)
            *to++ = (char)(*next++ == '_' ? '-' : *from >= 'A' && *from <= 'Z' ? *from - 'A' + 'a' : *from);
        else if (*next != '\0')
            *to++ = ' ';
        from = next;
    }
    *to = '\0';
    return text;
}

/* All that is inside the quotes, or else up to a comment and without the spaces around it. */
static char *read_value(char *text)
{
    char *start = skip_spaces(text), *end = *start == '"' || *start == '\'' ? strchr(start + 1, *start) : NULL;
    if (end != NULL && is_at_end(end + 1)) {
        *end = '\0';
        return start + 1;
    }
    end = text;
    for (char *next; *(next = skip_spaces(end)) != '\0' && (*next != '#' || next == end);)
        end = next + 1;
    *end = '\0';
    return end > text ? start : end;
}

/* A word processor's. They may or may not be meant as part of the value. */
static bool starts_with_curly_quote(const char *text)
{
    return strncmp(text, "\u201c", strlen("\u201c")) == 0 || strncmp(text, "\u2018", strlen("\u2018")) == 0;
}

/* A line may be pasted from a command or from a shell's profile. */
static ob_settings_line read_setting(char *line, ob_setting *setting)
{
    char *name = skip_prefix(line, "export");
    name = skip_prefix(skip_prefix(skip_spaces(name) > name ? skip_spaces(name) : line, "--"), "OUTBOARD_");
    char *name_end = name + strspn(name, NAME_CHARACTERS), *rest = skip_spaces(name_end);
    bool has_sign = *rest == '=' || (*rest == ':' && rest == name_end);
    if (name_end == name || (!has_sign && rest == name_end && *rest != '\0'))
        return OB_SETTINGS_BAD_LINE;
    bool is_curly = starts_with_curly_quote(skip_spaces(rest + has_sign));
    setting->value = !has_sign && is_at_end(rest) ? NULL : read_value(rest + has_sign);
    *name_end = '\0';
    setting->name = normalize(name);
    return is_curly ? OB_SETTINGS_CURLY_QUOTES : OB_SETTINGS_SETTING;
}

ob_settings_line ob_settings_file_read_line(char *line, ob_setting *setting)
{
    setting->line++;
    line = skip_spaces(line);
    if (is_at_end(line))
        return OB_SETTINGS_NOTHING;
    ob_settings_line kind = read_setting(line, setting);
    if (kind != OB_SETTINGS_BAD_LINE)
        return kind;
    char *end = line + strcspn(line, "]");
    if (*line != '[' && *end != ']')
        return OB_SETTINGS_BAD_LINE;
    bool is_whole = *line == '[' && *end == ']' && is_at_end(end + 1);
    *end = '\0';
    setting->section = normalize(line + (*line == '['));
    return is_whole ? OB_SETTINGS_SECTION : OB_SETTINGS_BAD_SECTION;
}

ob_status ob_settings_file_check_version(const ob_setting *setting, const char *path, ob_error *error)
{
    const char *value = setting->value != NULL ? setting->value : "";
    if (strcmp(value, FORMAT_VERSION) == 0)
        return OB_OK;
    return ob_error_set(error, OB_INVALID,
                        "%.300s, line %u: this Outboard reads version " FORMAT_VERSION
                        " of the format, not \"%.20s\"; upgrade it",
                        path, setting->line, value);
}

static ob_status add(ob_settings_file *file, const ob_setting *setting, const char *path, ob_error *error)
{
    const char *value = setting->value != NULL ? setting->value : "";
    if (strcmp(setting->name, "version") == 0)
        return ob_settings_file_check_version(setting, path, error);
    for (const ob_setting *other = file->settings; other < file->settings + file->count; other++) {
        if (strcmp(other->name, setting->name) == 0 && strcmp(other->section, setting->section) == 0 &&
            strcmp(other->value != NULL ? other->value : "", value) != 0)
            return ob_error_set(error, OB_INVALID, "%.300s, line %u: %.64s has another value on line %u; keep one",
                                path, setting->line, setting->name, other->line);
    }
    if (file->count == OB_MAX_SETTINGS)
        return ob_error_set(error, OB_INVALID, "%.300s has more than %d settings; remove some", path, OB_MAX_SETTINGS);
    file->settings[file->count++] = *setting;
    return OB_OK;
}

static void unify_line_ends(char *text)
{
    char *to = text;
    for (; *text != '\0'; text++) {
        if (text[0] != '\r' || text[1] != '\n')
            *to++ = (char)(*text == '\r' ? '\n' : *text);
    }
    *to = '\0';
}

ob_status ob_settings_file_decode(const void *bytes, size_t size, const char *path, ob_settings_file *file,
                                  ob_error *error)
{
    file->count = 0;
    if (size > OB_MAX_SETTINGS_FILE)
        return ob_error_set(error, OB_INVALID, "%.300s is larger than %d KiB; name a settings file", path,
                            OB_MAX_SETTINGS_FILE >> 10);
    size_t length;
    if (!ob_text_decode(bytes, size, file->text, &length))
        return ob_error_set(error, OB_INVALID,
                            "%.300s cannot be read as the UTF-16 that it says it is; save it as UTF-8", path);
    if (strlen(file->text) != length)
        return ob_error_set(
            error, OB_INVALID,
            "%.300s has zero bytes, so it is not text, or is UTF-16 with no byte-order mark; save it as UTF-8", path);
    unify_line_ends(file->text);
    return OB_OK;
}

ob_status ob_settings_file_parse(const void *bytes, size_t size, const char *path, ob_settings_file *file,
                                 ob_error *error)
{
    if (ob_settings_file_decode(bytes, size, path, file, error) != OB_OK)
        return OB_INVALID;
    ob_setting setting = {.section = ""};
    for (char *rest = file->text, *line; (line = strsep(&rest, "\n")) != NULL;) {
        ob_settings_line kind = ob_settings_file_read_line(line, &setting);
        if (kind == OB_SETTINGS_BAD_SECTION || kind == OB_SETTINGS_BAD_LINE)
            return ob_error_set(error, OB_INVALID, "%.300s, line %u: write NAME = VALUE, [COMMAND] or a # comment",
                                path, setting.line);
        if (kind == OB_SETTINGS_CURLY_QUOTES)
            return ob_error_set(error, OB_INVALID, "%.300s, line %u: " OB_CURLY_QUOTES_ADVICE, path, setting.line);
        if (kind == OB_SETTINGS_SETTING && add(file, &setting, path, error) != OB_OK)
            return OB_INVALID;
    }
    return OB_OK;
}
