#include "cli/settings_file.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <strings.h>

#define FORMAT_VERSION "1"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"

static char *put_utf8(char *to, uint32_t code)
{
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *to++ = (char)(more == 0 ? code : 0xff80U >> more | code >> 6 * more);
    while (more-- > 0)
        *to++ = (char)(0x80 | (code >> 6 * more & 0x3f));
    return to;
}

/* Windows PowerShell writes UTF-16. Returns the length of the UTF-8. */
static size_t decode(const uint8_t *bytes, size_t size, char *text)
{
    bool is_little = size >= 2 && ((bytes[0] == 0xff && bytes[1] == 0xfe) || (bytes[0] != 0 && bytes[1] == 0));
    bool is_big = size >= 2 && ((bytes[0] == 0xfe && bytes[1] == 0xff) || (bytes[0] == 0 && bytes[1] != 0));
    if ((!is_little && !is_big) || size % 2 != 0) {
        if (size > 0)
            memcpy(text, bytes, size);
        return size;
    }
    char *end = text;
    for (size_t i = 0; i < size; i += 2) {
        uint32_t code = (uint32_t)bytes[i + is_little] << 8 | bytes[i + is_big];
        if (code >> 10 == 0xd800 >> 10 && i + 2 < size) { /* the first of a pair */
            i += 2;
            code = 0x10000 + ((code & 0x3ff) << 10 | (bytes[i + is_little] & 3U) << 8 | bytes[i + is_big]);
        }
        end = put_utf8(end, code);
    }
    return (size_t)(end - text);
}

/* What editors and web pages leave in text, and what it stands for. */
static void make_plain(char *text)
{
    static const struct {
        const char *from, *to;
    } changes[] = {{"\r\n", "\n"},  {"\r", "\n"},     {"\t", " "},     {"\x1a", ""},    {"\ufeff", ""},
                   {"\u200b", ""},  {"\u00a0", " "},  {"\u202f", " "}, {"\u3000", " "}, {"\u2018", "'"},
                   {"\u2019", "'"}, {"\u201c", "\""}, {"\u201d", "\""}};
    char *to = text;
    while (*text != '\0') {
        size_t i = 0;
        while (i < OB_COUNT(changes) && strncmp(text, changes[i].from, strlen(changes[i].from)) != 0)
            i++;
        if (i == OB_COUNT(changes)) {
            *to++ = *text++;
            continue;
        }
        text += strlen(changes[i].from);
        if (changes[i].to[0] != '\0')
            *to++ = changes[i].to[0];
    }
    *to = '\0';
}

static char *skip_spaces(char *text)
{
    return text + strspn(text, " ");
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
    for (char *from = skip_spaces(text); *from != '\0'; from++) {
        if (*from != ' ' || (from[1] != ' ' && from[1] != '\0'))
            *to++ = (char)(*from == '_' ? '-' : tolower((unsigned char)*from));
    }
    *to = '\0';
    return text;
}

static char *read_value(char *text)
{
    char *end = *text == '"' || *text == '\'' ? strchr(text + 1, *text) : NULL;
    if (end != NULL && is_at_end(end + 1)) {
        *end = '\0';
        return text + 1;
    }
    for (end = text; *end != '\0' && !(*end == '#' && end[-1] == ' ');)
        end++;
    while (end > text && end[-1] == ' ')
        end--;
    *end = '\0';
    return text;
}

/* A line may be pasted from a command or from a shell's profile. */
static bool read_setting(char *line, ob_setting *setting)
{
    char *name = skip_prefix(skip_prefix(skip_spaces(skip_prefix(line, "export ")), "--"), "OUTBOARD_");
    char *name_end = name + strspn(name, NAME_CHARACTERS), *rest = skip_spaces(name_end);
    bool has_sign = *rest == '=' || (*rest == ':' && rest == name_end);
    if (name_end == name || (!has_sign && rest == name_end && *rest != '\0'))
        return false;
    setting->value = has_sign ? read_value(skip_spaces(rest + 1)) : is_at_end(rest) ? NULL : read_value(rest);
    *name_end = '\0';
    setting->name = normalize(name);
    return true;
}

ob_settings_line ob_settings_file_read_line(char *line, ob_setting *setting)
{
    setting->line++;
    line = skip_spaces(line);
    if (is_at_end(line))
        return OB_SETTINGS_NOTHING;
    if (*line != '[' && read_setting(line, setting))
        return OB_SETTINGS_SETTING;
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

ob_status ob_settings_file_decode(const void *bytes, size_t size, const char *path, ob_settings_file *file,
                                  ob_error *error)
{
    file->count = 0;
    if (size > OB_MAX_SETTINGS_FILE)
        return ob_error_set(error, OB_INVALID, "%.300s is larger than %d KiB; name a settings file", path,
                            OB_MAX_SETTINGS_FILE >> 10);
    size_t length = decode(bytes, size, file->text);
    file->text[length] = '\0';
    if (strlen(file->text) != length)
        return ob_error_set(error, OB_INVALID, "%.300s is not text; save it as UTF-8", path);
    make_plain(file->text);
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
        if (kind == OB_SETTINGS_SETTING && add(file, &setting, path, error) != OB_OK)
            return OB_INVALID;
    }
    return OB_OK;
}
