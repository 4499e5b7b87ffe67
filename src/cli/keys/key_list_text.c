#include "cli/keys/key_list_text.h"

#include <ctype.h>
#include <stdarg.h>
#include <string.h>

#include "base/quantity.h"
#include "cli/keys/key_terms.h"
#include "job/key.h"
#include "job/settings_file.h"

enum { MAX_TEXT = sizeof((ob_settings_file *)NULL)->text };

_Static_assert((size_t)MAX_TEXT < OB_MAX_KEY_LIST_DIGITS, "every digit of a list must fit");

typedef struct reader {
    const char *text;
    char *copy;        /* of the text, which reading cuts into strings */
    size_t start, end; /* of the line */
    ob_settings_line kind;
    ob_setting setting;
} reader;

static reader start_reading(const char *text, char *copy)
{
    snprintf(copy, MAX_TEXT, "%s", text);
    return (reader){.text = text, .copy = copy, .setting.section = ""};
}

static bool next_line(reader *from)
{
    from->start = from->end + (from->setting.line > 0 && from->text[from->end] == '\n');
    if (from->text[from->start] == '\0')
        return false;
    from->end = from->start + strcspn(from->text + from->start, "\n");
    from->copy[from->end] = '\0';
    from->kind = ob_settings_file_read_line(from->copy + from->start, &from->setting);
    return true;
}

static const char *value_of(const ob_setting *setting)
{
    return setting->value != NULL ? setting->value : "";
}

/* ---- Parsing ---- */

typedef struct entry {
    const char *section;
    bool is_faulty;
    ob_key_terms terms;
    size_t count;
    ob_setting settings[OB_KEY_TERMS];
} entry;

typedef struct parse {
    char copy[MAX_TEXT];
    const char *path;
    ob_error first_mistake;
    size_t count;
    entry entries[OB_MAX_KEYS];
} parse;

/* `in` may be null, and `line` zero. */
OB_PRINTF(4, 5) static void note_mistake(parse *state, entry *in, unsigned line, const char *format, ...)
{
    if (in != NULL)
        in->is_faulty = true;
    if (state->first_mistake.status != OB_OK)
        return;
    char where[32] = "", what[220];
    if (line != 0)
        snprintf(where, sizeof where, ", line %u", line);
    va_list values;
    va_start(values, format);
    vsnprintf(what, sizeof what, format, values);
    va_end(values);
    ob_error_set(&state->first_mistake, OB_INVALID, "%.250s%s: %s", state->path, where, what);
}

static entry *find_entry(parse *state, const char *section)
{
    for (entry *each = state->entries; each < state->entries + state->count; each++) {
        if (strcmp(each->section, section) == 0)
            return each;
    }
    return NULL;
}

/* Null if the line can belong to none. */
static entry *open_entry(parse *state, const ob_setting *line)
{
    entry *found = find_entry(state, line->section);
    ob_error cause;
    if (found != NULL || line->section[0] == '\0')
        return found;
    if (state->count == OB_MAX_KEYS) {
        note_mistake(state, NULL, line->line, "there are more than %d keys; revoke some", OB_MAX_KEYS);
        return NULL;
    }
    found = &state->entries[state->count++];
    found->section = line->section;
    if (ob_key_terms_set_name(&found->terms, line->section, &cause) != OB_OK)
        note_mistake(state, found, line->line, "%s", cause.message);
    return found;
}

static void take_term(parse *state, const ob_setting *setting)
{
    entry *into = open_entry(state, setting);
    if (into == NULL) {
        note_mistake(state, NULL, setting->line, "put a key's [NAME] above this line");
        return;
    }
    for (const ob_setting *other = into->settings; other < into->settings + into->count; other++) {
        if (strcmp(other->name, setting->name) != 0)
            continue;
        if (strcmp(value_of(other), value_of(setting)) != 0)
            note_mistake(state, into, setting->line, "%s has another value on line %u; keep one", setting->name,
                         other->line);
        return;
    }
    ob_error cause;
    if (ob_key_terms_set(&into->terms, setting->name, value_of(setting), &cause) == OB_OK)
        into->settings[into->count++] = *setting;
    else
        note_mistake(state, into, setting->line, "%s", cause.message);
}

/* A later format may give the same lines another meaning, so none of them counts. */
static bool take_version(parse *state, const ob_setting *setting)
{
    uint64_t number;
    ob_error cause;
    if (ob_settings_file_check_version(setting, state->path, &cause) == OB_OK)
        return true;
    bool is_later = ob_parse_count(value_of(setting), UINT32_MAX, &number) && number > 1;
    cause.status = is_later ? OB_VERSION : OB_INVALID;
    if (is_later || state->first_mistake.status == OB_OK)
        state->first_mistake = cause;
    return !is_later;
}

static void take_lines(parse *state, const char *text)
{
    for (reader from = start_reading(text, state->copy); next_line(&from);) {
        const ob_setting *line = &from.setting;
        if (from.kind == OB_SETTINGS_BAD_SECTION || from.kind == OB_SETTINGS_BAD_LINE) {
            note_mistake(state, open_entry(state, line), line->line, "write NAME = VALUE, [NAME] or a # comment");
        } else if (from.kind == OB_SETTINGS_CURLY_QUOTES) {
            note_mistake(state, open_entry(state, line), line->line, OB_CURLY_QUOTES_ADVICE);
        } else if (from.kind == OB_SETTINGS_SETTING && strcmp(line->name, "version") != 0) {
            take_term(state, line);
        } else if (from.kind == OB_SETTINGS_SETTING && !take_version(state, line)) {
            state->count = 0;
            return;
        }
    }
}

static void check_secrets(parse *state)
{
    for (entry *each = state->entries; each < state->entries + state->count; each++) {
        if (ob_secret_equal(&each->terms.secret, &(ob_secret){0}))
            note_mistake(state, each, 0, "[%s] has no key; remove it, and use `outboard key add`", each->terms.name);
        for (entry *other = state->entries; other < each; other++) {
            if (!ob_secret_equal(&each->terms.secret, &other->terms.secret))
                continue;
            other->is_faulty = true;
            note_mistake(state, each, 0, "[%s] and [%s] have the same key; keep one", other->terms.name,
                         each->terms.name);
        }
    }
}

static char *append_digits(char *to, const char *line, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        if (isxdigit((unsigned char)line[i]))
            *to++ = (char)tolower((unsigned char)line[i]);
    }
    return stpcpy(to, "\n");
}

static void gather_digits(parse *state, const char *text, ob_key_list *list)
{
    static char copy[MAX_TEXT];
    char *all = list->all_digits, *faulty = list->faulty_digits;
    for (reader from = start_reading(text, copy); next_line(&from);) {
        const entry *in = find_entry(state, from.setting.section);
        all = append_digits(all, text + from.start, from.end - from.start);
        if (from.kind != OB_SETTINGS_NOTHING && (in == NULL || in->is_faulty))
            faulty = append_digits(faulty, text + from.start, strcspn(text + from.start, "#\n"));
    }
    explicit_bzero(copy, sizeof copy);
}

ob_status ob_key_list_parse(const char *text, const char *path, ob_key_list *list, ob_error *error)
{
    static parse state;
    state.path = path;
    take_lines(&state, text);
    check_secrets(&state);
    memset(list, 0, sizeof *list);
    list->is_text = true;
    for (const entry *each = state.entries; each < state.entries + state.count; each++) {
        if (!each->is_faulty)
            list->keys[list->count++] = each->terms;
    }
    gather_digits(&state, text, list);
    ob_status status = state.first_mistake.status;
    if (status != OB_OK && error != NULL)
        *error = state.first_mistake;
    explicit_bzero(&state, sizeof state);
    return status;
}

/* ---- Removing an entry ---- */

/* Whether the line gives a key other than the entry's first. */
static bool note_secret(const reader *from, ob_key_removal *removal)
{
    const char *value = value_of(&from->setting);
    ob_secret secret;
    if ((from->kind != OB_SETTINGS_SETTING && from->kind != OB_SETTINGS_CURLY_QUOTES) ||
        !ob_key_parse(value, strlen(value), &secret))
        return false;
    if (!removal->has_secret)
        removal->secret = secret;
    removal->has_secret = true;
    return !ob_secret_equal(&secret, &removal->secret);
}

ob_key_removal ob_key_list_copy_without(const char *text, const char *name, FILE *to)
{
    static char copy[MAX_TEXT];
    ob_key_removal removal = {0};
    size_t copied = 0; /* the text before this has been written or dropped */
    for (reader from = start_reading(text, copy); next_line(&from);) {
        if (from.kind == OB_SETTINGS_NOTHING || strcmp(from.setting.section, name) != 0)
            continue;
        removal.was_found = true;
        if (from.kind == OB_SETTINGS_SECTION || from.kind == OB_SETTINGS_BAD_SECTION)
            fwrite(text + copied, 1, from.start - copied, to);
        if (note_secret(&from, &removal)) {
            fprintf(to, "# %.*s\n", (int)(from.end - from.start), text + from.start);
            removal.has_left_other_keys = true;
        }
        copied = from.end + (text[from.end] == '\n');
    }
    const char *rest = text + copied;
    fprintf(to, "%s%s", rest, *rest != '\0' && rest[strlen(rest) - 1] != '\n' ? "\n" : "");
    explicit_bzero(copy, sizeof copy);
    return removal;
}
