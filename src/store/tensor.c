#include "store/tensor.h"

#include <inttypes.h>
#include <openssl/asn1.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/sized.h"
#include "library/result.h"

/* Snapshots depend on this and on `home_of`: neither may change. */
enum { SPLIT_FROM = 1 << 20 };

/* The length of the character at `text`; 0 if it is a control character, or not UTF-8. */
static size_t character_length(const char *text)
{
    unsigned long point = (uint8_t)text[0];
    int length = point < 0x80 ? 1 : UTF8_getc((const uint8_t *)text, (int)strnlen(text, 4), &point);
    bool is_control = point < 0x20 || (point >= 0x7f && point < 0xa0);
    return length > 0 && !is_control && point <= 0x10ffff ? (size_t)length : 0;
}

bool ob_fail(ob_failure *failure, ob_store_result result, const char *format, ...)
{
    if (failure->result != OB_STORE_OK)
        return false;
    failure->result = result;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure->message, sizeof failure->message, format, arguments);
    va_end(arguments);
    /* A name may have been cut within a character, or be the very thing that was refused. */
    for (char *at = failure->message; *at != '\0';) {
        size_t length = character_length(at);
        if (length == 0)
            *at = '?';
        at += length;
    }
    return false;
}

bool ob_fail_exhausted(ob_failure *failure)
{
    return ob_fail(failure, OB_STORE_SYSTEM, "out of memory, threads or descriptors; raise the process's limits");
}

ob_store_result ob_failure_report(const ob_failure *failure)
{
    if (failure->result != OB_STORE_OK)
        ob_result_fail(OB_RESULT_INVALID, "%s", failure->message);
    return failure->result;
}

bool ob_struct_import(void *own, size_t own_size, size_t first_size, const void *given, const char *name,
                      ob_failure *failure)
{
    memset(own, 0, own_size);
    if (given == NULL)
        return true;
    if (!ob_sized_is_valid(given, first_size))
        return ob_fail(failure, OB_STORE_INVALID, "struct_size is wrong; set it to sizeof(%s)", name);
    if (ob_sized_sets_more(given, own_size))
        return ob_fail(failure, OB_STORE_INVALID, "the %s sets a field that this library lacks; zero it", name);
    ob_sized_read(own, own_size, given);
    return true;
}

static const struct {
    const char *name;
    uint8_t bits; /* 0: any whole bytes, and the name takes their number */
} codes[] = {
    [OB_TYPE_INT] = {"int", 0},
    [OB_TYPE_UINT] = {"uint", 0},
    [OB_TYPE_FLOAT] = {"float", 0},
    [OB_TYPE_OPAQUE] = {"opaque", 0},
    [OB_TYPE_BFLOAT] = {"bfloat", 0},
    [OB_TYPE_COMPLEX] = {"complex", 0},
    [OB_TYPE_BOOL] = {"bool", 8},
    [OB_TYPE_FLOAT8_E3M4] = {"float8_e3m4", 8},
    [OB_TYPE_FLOAT8_E4M3] = {"float8_e4m3", 8},
    [OB_TYPE_FLOAT8_E4M3B11FNUZ] = {"float8_e4m3b11fnuz", 8},
    [OB_TYPE_FLOAT8_E4M3FN] = {"float8_e4m3fn", 8},
    [OB_TYPE_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", 8},
    [OB_TYPE_FLOAT8_E5M2] = {"float8_e5m2", 8},
    [OB_TYPE_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", 8},
    [OB_TYPE_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", 8},
    [OB_TYPE_FLOAT6_E2M3FN] = {"float6_e2m3fn", 6},
    [OB_TYPE_FLOAT6_E3M2FN] = {"float6_e3m2fn", 6},
    [OB_TYPE_FLOAT4_E2M1FN] = {"float4_e2m1fn", 4},
};

static bool is_valid_type(ob_type type)
{
    if (type.code >= OB_COUNT(codes) || type.bits == 0 || type.lanes == 0)
        return false;
    if (codes[type.code].bits != 0)
        return type.bits == codes[type.code].bits;
    return type.bits % 8 == 0 || (type.code <= OB_TYPE_UINT && type.bits < 8);
}

const char *ob_type_name(ob_type type)
{
    static _Thread_local char name[48];
    int length;
    if (!is_valid_type(type))
        length = snprintf(name, sizeof name, "unknown(code %u, %u bits)", type.code, type.bits);
    else if (codes[type.code].bits != 0)
        length = snprintf(name, sizeof name, "%s", codes[type.code].name);
    else
        length = snprintf(name, sizeof name, "%s%u", codes[type.code].name, type.bits);
    if (type.lanes != 1)
        snprintf(name + length, sizeof name - (size_t)length, "_x%u", type.lanes);
    return name;
}

ob_spec ob_spec_of(const ob_tensor *tensor)
{
    ob_spec spec = {.type = tensor->type, .rank = tensor->rank};
    memcpy(spec.shape, tensor->shape, ob_min(tensor->rank, OB_TENSOR_MAX_RANK) * sizeof *spec.shape);
    return spec;
}

void ob_spec_export(const ob_spec *spec, ob_tensor *tensor)
{
    tensor->type = spec->type;
    tensor->rank = spec->rank;
    memcpy(tensor->shape, spec->shape, sizeof tensor->shape);
}

/* Of the dimensions from `first` on. Empty ones count as one towards the limit, so that no row is over it either. */
static uint64_t count_bits(const ob_spec *spec, uint32_t first)
{
    if (!is_valid_type(spec->type) || spec->rank > OB_TENSOR_MAX_RANK)
        return UINT64_MAX;
    uint64_t bits = (uint64_t)spec->type.bits * spec->type.lanes;
    bool is_empty = false;
    for (uint32_t i = first; i < spec->rank; i++) {
        is_empty |= spec->shape[i] == 0;
        if (spec->shape[i] < 0 || __builtin_mul_overflow(bits, ob_max((size_t)spec->shape[i], 1), &bits) ||
            bits > 8 * OB_MAX_TENSOR_BYTES)
            return UINT64_MAX;
    }
    return is_empty ? 0 : bits;
}

size_t ob_spec_size(const ob_spec *spec)
{
    uint64_t bits = count_bits(spec, 0);
    return bits == UINT64_MAX ? SIZE_MAX : (bits + 7) / 8;
}

size_t ob_spec_row_size(const ob_spec *spec)
{
    uint64_t bits = count_bits(spec, 1);
    return spec->rank == 0 || bits % 8 != 0 ? SIZE_MAX : bits / 8;
}

size_t ob_tensor_size(const ob_tensor *tensor)
{
    if (tensor == NULL)
        return SIZE_MAX;
    ob_spec spec = ob_spec_of(tensor);
    return ob_spec_size(&spec);
}

bool ob_spec_equal(const ob_spec *a, const ob_spec *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

ob_spec_text ob_spec_format(const ob_spec *spec)
{
    ob_spec_text out;
    size_t at = (size_t)snprintf(out.text, sizeof out.text, "%s[", ob_type_name(spec->type));
    for (size_t i = 0; i < ob_min(spec->rank, OB_TENSOR_MAX_RANK) && at < sizeof out.text; i++)
        at += (size_t)snprintf(out.text + at, sizeof out.text - at, "%s%" PRId64, i > 0 ? ", " : "", spec->shape[i]);
    if (at < sizeof out.text)
        snprintf(out.text + at, sizeof out.text - at, "]");
    return out;
}

bool ob_spec_check(const char *name, const ob_spec *stored, const ob_spec *given, bool by_rows, ob_failure *failure)
{
    ob_spec expected = *stored;
    if (by_rows && ob_spec_row_size(stored) == SIZE_MAX)
        return ob_fail(failure, OB_STORE_MISMATCH, "\"%.200s\" is %s, which has no rows of whole bytes", name,
                       ob_spec_format(stored).text);
    if (given == NULL)
        return true;
    if (by_rows)
        expected.shape[0] = given->shape[0];
    ob_spec paired = *given;
    if (expected.rank > 1 && paired.rank == expected.rank) { /* pairing a vector would change its rows */
        ob_pair_fp4(&expected.type, expected.rank, expected.shape);
        ob_pair_fp4(&paired.type, paired.rank, paired.shape);
    }
    return ob_spec_equal(&expected, &paired) ||
           ob_fail(failure, OB_STORE_MISMATCH, "\"%.200s\" is %s, but %s %s", name, ob_spec_format(stored).text,
                   by_rows ? "the rows given are" : "the tensor given is", ob_spec_format(given).text);
}

bool ob_name_check(const char *name, size_t longest, const char *what, ob_failure *failure)
{
    if (name == NULL || name[0] == '\0')
        return ob_fail(failure, OB_STORE_INVALID, "the name of a %s is empty", what);
    if (strnlen(name, longest + 1) > longest)
        return ob_fail(failure, OB_STORE_INVALID, "the %s name \"%.40s...\" is over the limit of %zu bytes", what, name,
                       longest);
    for (size_t at = 0, length; name[at] != '\0'; at += length) {
        if ((length = character_length(name + at)) == 0)
            return ob_fail(failure, OB_STORE_INVALID, "the %s name \"%.200s\" has a control character or is not UTF-8",
                           what, name);
    }
    return true;
}

/* By FNV-1a. */
static uint32_t home_of(const char *name, uint32_t servers)
{
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (; *name != '\0'; name++)
        hash = (hash ^ (uint8_t)*name) * UINT64_C(0x100000001b3);
    return (uint32_t)((hash ^ hash >> 32) % servers);
}

ob_part ob_part_of(const char *name, const ob_spec *spec, ob_shard shard)
{
    ob_part whole = {.rows = spec->shape[0], .size = ob_spec_size(spec)};
    if (shard.count <= 1)
        return whole;
    size_t row_size = ob_spec_row_size(spec);
    if (whole.size < SPLIT_FROM || row_size == SIZE_MAX || whole.rows < shard.count)
        return home_of(name, shard.count) == shard.index ? whole : (ob_part){0};
    int64_t first = whole.rows * shard.index / shard.count, end = whole.rows * (shard.index + 1) / shard.count;
    return (ob_part){first, end - first, (size_t)first * row_size, (size_t)(end - first) * row_size};
}

bool ob_rows_check(const char *name, const ob_spec *stored, const int64_t *rows, size_t count, ob_failure *failure)
{
    for (size_t i = 0; i < count; i++) {
        if (ob_unlikely((uint64_t)rows[i] >= (uint64_t)stored->shape[0]))
            return ob_fail(failure, OB_STORE_OUT_OF_RANGE, "\"%.200s\" has %" PRId64 " rows, so no row %" PRId64, name,
                           stored->shape[0], rows[i]);
    }
    return true;
}
