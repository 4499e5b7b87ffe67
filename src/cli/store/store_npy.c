#include "cli/store/store_npy.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"

#define MAGIC "\x93NUMPY"
enum { MAGIC_SIZE = 6, LENGTH_AT = 8, FIRST_TEXT_AT = 10, LONGEST_TEXT = 4095, ALIGNMENT = 64 };

static const struct {
    const char *name;
    uint8_t code, bits;
} types[] = {
    {"i1", OB_TYPE_INT, 8},      {"i2", OB_TYPE_INT, 16},       {"i4", OB_TYPE_INT, 32},   {"i8", OB_TYPE_INT, 64},
    {"u1", OB_TYPE_UINT, 8},     {"u2", OB_TYPE_UINT, 16},      {"u4", OB_TYPE_UINT, 32},  {"u8", OB_TYPE_UINT, 64},
    {"f2", OB_TYPE_FLOAT, 16},   {"f4", OB_TYPE_FLOAT, 32},     {"f8", OB_TYPE_FLOAT, 64}, {"b1", OB_TYPE_BOOL, 8},
    {"c8", OB_TYPE_COMPLEX, 64}, {"c16", OB_TYPE_COMPLEX, 128},
};

bool ob_npy_is(const uint8_t *bytes, size_t size)
{
    return size >= MAGIC_SIZE && memcmp(bytes, MAGIC, MAGIC_SIZE) == 0;
}

const char *ob_shape_parse(const char *text, ob_tensor *tensor)
{
    for (tensor->rank = 0; isdigit((unsigned char)*(text += strspn(text, " "))); text += *text == ',') {
        char *end;
        if (tensor->rank == OB_TENSOR_MAX_RANK)
            return NULL;
        tensor->shape[tensor->rank++] = strtoll(text, &end, 10);
        text = end;
    }
    return text;
}

/* What follows 'key': in a Python dictionary, or "". */
static const char *value_of(const char *text, const char *key)
{
    const char *found = strstr(text, key);
    return found != NULL ? found + strlen(key) + strspn(found + strlen(key), "'\": ") : "";
}

static bool parse_type(const char *text, ob_type *type)
{
    for (size_t i = 0; (*text == '<' || *text == '|') && i < OB_COUNT(types); i++) {
        size_t length = strlen(types[i].name);
        if (strncmp(text + 1, types[i].name, length) == 0 && strcspn(text + 1, "'\"") == length) {
            *type = (ob_type){types[i].code, types[i].bits, 1};
            return true;
        }
    }
    return false;
}

const char *ob_npy_parse(uint8_t *bytes, size_t size, ob_tensor *tensor)
{
    uint32_t length = 0;
    size_t start = size > MAGIC_SIZE && bytes[MAGIC_SIZE] == 1 ? FIRST_TEXT_AT : LENGTH_AT + sizeof length;
    if (size >= start)
        memcpy(&length, bytes + LENGTH_AT, start - LENGTH_AT);
    if (size < start + length)
        return "it is cut off in its header";
    char text[LONGEST_TEXT + 1] = {0};
    memcpy(text, bytes + start, ob_min(length, LONGEST_TEXT));

    if (!parse_type(value_of(text, "descr"), &tensor->type))
        return "its type is not a little-endian number; objects, which are pickles, are never loaded";
    if (strncmp(value_of(text, "fortran_order"), "False", strlen("False")) != 0)
        return "it is not in row-major order; save numpy.ascontiguousarray of it";
    const char *shape = value_of(text, "shape");
    if (*shape != '(' || (shape = ob_shape_parse(shape + 1, tensor)) == NULL || *shape != ')')
        return "its shape is damaged, or has more than 16 dimensions";
    size_t left = size - start - length;
    if (ob_tensor_size(tensor) != left)
        return ob_tensor_size(tensor) > left ? "it is cut off" : "it has bytes after its array";
    tensor->data = bytes + start + length;
    return NULL;
}

size_t ob_npy_format(const ob_tensor *tensor, char header[OB_NPY_MAX_HEADER])
{
    const ob_type *type = &tensor->type;
    size_t i = 0;
    while (i < OB_COUNT(types) && (types[i].code != type->code || types[i].bits != type->bits || type->lanes != 1))
        i++;
    if (i == OB_COUNT(types))
        return 0;
    char *end = header + FIRST_TEXT_AT;
    end += sprintf(end, "{'descr': '<%s', 'fortran_order': False, 'shape': (", types[i].name);
    for (uint32_t axis = 0; axis < tensor->rank; axis++)
        end += sprintf(end, "%" PRId64 ", ", tensor->shape[axis]);
    end = stpcpy(end, ")}");
    size_t size = ob_align_up(end - header + 1, ALIGNMENT);
    memset(end, ' ', header + size - end);
    header[size - 1] = '\n';
    uint16_t length = size - FIRST_TEXT_AT;
    memcpy(mempcpy(header, MAGIC "\1\0", LENGTH_AT), &length, sizeof length);
    return size;
}
