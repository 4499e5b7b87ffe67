#include "store/safetensors_json.h"

#include <errno.h>
#include <json-c/json_visit.h>
#include <string.h>

#include "store/safetensors.h"

enum {
    MAX_DEPTH = 16,
    /* These two bound the parser's memory. */
    MAX_OBJECTS = OB_SAFETENSORS_MAX_TENSORS + 2,
    MAX_VALUES = 12 * OB_SAFETENSORS_MAX_TENSORS,
};

bool ob_safetensors_is_utf8(const char *text, size_t size)
{
    static const uint32_t smallest[] = {0, 0x80, 0x800, 0x10000};
    for (size_t i = 0; i < size;) {
        uint8_t lead = text[i++];
        if (lead < 0x80)
            continue;
        size_t more = lead >= 0xf0 ? 3 : lead >= 0xe0 ? 2 : 1;
        if (lead < 0xc0 || lead > 0xf4 || size - i < more)
            return false;
        uint32_t point = lead & (0x3f >> more);
        for (size_t end = i + more; i < end; i++) {
            if ((text[i] & 0xc0) != 0x80)
                return false;
            point = point << 6 | (text[i] & 0x3f);
        }
        if (point < smallest[more] || point > 0x10ffff || (point >= 0xd800 && point <= 0xdfff))
            return false;
    }
    return true;
}

/* One pass that allocates nothing. Returns what is wrong, or null and the number of members in all objects. */
static const char *survey(const char *text, size_t size, size_t *members)
{
    size_t objects = 0, values = 0;
    bool quoted = false;
    *members = 0;
    for (size_t i = 0; i < size; i++) {
        uint8_t c = text[i];
        if (c == '"') {
            quoted = !quoted;
        } else if (c == '\0' || (quoted && c < ' ')) {
            return "a control character";
        } else if (quoted) {
            if (size - i >= 6 && c == '\\' && memcmp(text + i, "\\u0000", 6) == 0)
                return "a NUL in a string";
            i += c == '\\';
        } else if (c == '\'') {
            return "a single quote";
        } else {
            *members += c == ':';
            objects += c == '{';
            values += c == ',' || c == '[';
            if (objects > MAX_OBJECTS || values > MAX_VALUES)
                return "too many entries";
        }
    }
    return ob_safetensors_is_utf8(text, size) ? NULL : "bytes that are not UTF-8";
}

bool ob_safetensors_json_fits(const char *text, size_t size)
{
    size_t members;
    return survey(text, size, &members) == NULL;
}

static int count_member(json_object *value, int flags, json_object *parent, const char *key, size_t *index, void *count)
{
    (void)value, (void)parent, (void)index;
    *(size_t *)count += key != NULL && flags != JSON_C_VISIT_SECOND;
    return JSON_C_VISIT_RETURN_CONTINUE;
}

/* json-c 0.16 goes on when memory runs out: it leaves bytes out of what it reads or writes, or crashes on a null name.
 * The linker sends its calls of these two functions here. */
static _Thread_local bool ran_out;

int real_add(json_object *object, const char *key, json_object *value) __asm__("__real_json_object_object_add");
int checked_add(json_object *object, const char *key, json_object *value) __asm__("__wrap_json_object_object_add");
int real_append(struct printbuf *to, const char *bytes, int size) __asm__("__real_printbuf_memappend");
int checked_append(struct printbuf *to, const char *bytes, int size) __asm__("__wrap_printbuf_memappend");

int checked_add(json_object *object, const char *key, json_object *value)
{
    int result = key != NULL ? real_add(object, key, value) : -1;
    ran_out |= result < 0;
    return result;
}

int checked_append(struct printbuf *to, const char *bytes, int size)
{
    int result = real_append(to, bytes, size);
    ran_out |= result < 0;
    return result;
}

const char *ob_safetensors_json_format(json_object *object, size_t *size)
{
    ran_out = false;
    const char *text =
        json_object_to_json_string_length(object, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE, size);
    return ran_out ? NULL : text;
}

ob_status ob_safetensors_json_parse(const char *text, size_t size, json_object **object, ob_error *error)
{
    size_t written, kept = 0;
    const char *fault = size > OB_SAFETENSORS_MAX_HEADER ? "more than 100 MB" : survey(text, size, &written);
    if (fault != NULL)
        return ob_error_set(error, OB_INVALID, "its JSON has %s", fault);

    json_tokener *tokener = json_tokener_new_ex(MAX_DEPTH);
    if (tokener == NULL)
        return ob_error_set(error, OB_NO_MEMORY, "out of memory");
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    ran_out = false;
    errno = 0;
    json_object *parsed = json_tokener_parse_ex(tokener, text, (int)size);
    ran_out |= parsed == NULL && errno == ENOMEM;
    enum json_tokener_error result = json_tokener_get_error(tokener);
    size_t end = json_tokener_get_parse_end(tokener);
    json_tokener_free(tokener);

    if (ran_out) {
        json_object_put(parsed);
        return ob_error_set(error, OB_NO_MEMORY, "out of memory");
    }
    if (result == json_tokener_continue)
        fault = "it ends early";
    else if (result != json_tokener_success)
        fault = json_tokener_error_desc(result);
    else if (end != size || !json_object_is_type(parsed, json_type_object))
        fault = "it is not one object";
    if (fault != NULL) {
        json_object_put(parsed);
        return ob_error_set(error, OB_INVALID, "its JSON is wrong at byte %zu (%s)", end, fault);
    }
    json_c_visit(parsed, 0, count_member, &kept);
    if (kept != written) {
        json_object_put(parsed);
        return ob_error_set(error, OB_INVALID, "its JSON has a name twice");
    }
    *object = parsed;
    return OB_OK;
}

json_object *ob_safetensors_json_member(json_object *object, const char *key, json_type type)
{
    json_object *member;
    return json_object_object_get_ex(object, key, &member) && json_object_is_type(member, type) ? member : NULL;
}
