#include "store/safetensors/strict_json.h"

#include <stdlib.h>
#include <string.h>

#include "store/safetensors/safetensors.h"

enum {
    MAX_DEPTH = 16,
    /* The parser keeps all values in one block, 16 bytes each, and grows it by half. This allows 26 for each of the
     * most tensors that a file can have. */
    LARGEST_BLOCK = 26 * OB_SAFETENSORS_MAX_TENSORS * 24,
};

static int by_name(const void *a, const void *b)
{
    return strcmp(yyjson_get_str(*(yyjson_val *const *)a), yyjson_get_str(*(yyjson_val *const *)b));
}

ob_json_names ob_json_names_sort(yyjson_val *object)
{
    ob_json_names names = {.sorted = calloc(yyjson_obj_size(object) + 1, sizeof(yyjson_val *))};
    if (names.sorted == NULL)
        return names;
    yyjson_obj_iter members = yyjson_obj_iter_with(object);
    for (yyjson_val *name; (name = yyjson_obj_iter_next(&members)) != NULL;)
        names.sorted[names.count++] = name;
    qsort(names.sorted, names.count, sizeof(yyjson_val *), by_name);
    return names;
}

static int against_name(const void *text, const void *name)
{
    return strcmp(text, yyjson_get_str(*(yyjson_val *const *)name));
}

yyjson_val **ob_json_names_find(const ob_json_names *names, const char *name)
{
    return bsearch(name, names->sorted, names->count, sizeof(yyjson_val *), against_name);
}

static ob_status refuse_repeats(yyjson_val *object, ob_error *error)
{
    ob_json_names names = ob_json_names_sort(object);
    ob_status status = names.sorted != NULL ? OB_OK : ob_error_set(error, OB_NO_MEMORY, "out of memory");
    for (size_t i = 1; status == OB_OK && i < names.count; i++) {
        if (by_name(&names.sorted[i - 1], &names.sorted[i]) == 0)
            status = ob_error_set(error, OB_INVALID, "its JSON has the name '%.200s' twice",
                                  yyjson_get_str(names.sorted[i]));
    }
    free(names.sorted);
    return status;
}

/* Refuses what JSON allows and we do not. */
static ob_status check(yyjson_val *value, int depth, ob_error *error) // NOLINT(misc-no-recursion): to MAX_DEPTH
{
    if (yyjson_is_str(value) && strlen(yyjson_get_str(value)) != yyjson_get_len(value))
        return ob_error_set(error, OB_INVALID, "its JSON has a NUL in a string");
    if (!yyjson_is_ctn(value))
        return OB_OK;
    if (depth > MAX_DEPTH)
        return ob_error_set(error, OB_INVALID, "its JSON is nested too deep, over %d levels", MAX_DEPTH);
    ob_status status = OB_OK;
    yyjson_val *each;
    yyjson_arr_iter elements = yyjson_arr_iter_with(value);
    while (status == OB_OK && (each = yyjson_arr_iter_next(&elements)) != NULL)
        status = check(each, depth + 1, error);
    yyjson_obj_iter members = yyjson_obj_iter_with(value);
    while (status == OB_OK && (each = yyjson_obj_iter_next(&members)) != NULL) {
        if ((status = check(each, depth + 1, error)) == OB_OK)
            status = check(yyjson_obj_iter_get_val(each), depth + 1, error);
    }
    return status == OB_OK && yyjson_obj_size(value) > 1 ? refuse_repeats(value, error) : status;
}

static void *reallocate(void *is_too_large, void *old, size_t old_size, size_t size)
{
    (void)old_size;
    *(bool *)is_too_large = size > LARGEST_BLOCK;
    return size > LARGEST_BLOCK ? NULL : realloc(old, size);
}

static void *allocate(void *is_too_large, size_t size)
{
    return reallocate(is_too_large, NULL, 0, size);
}

static void release(void *is_too_large, void *memory)
{
    (void)is_too_large;
    free(memory);
}

ob_status ob_safetensors_json_parse(const char *text, size_t size, yyjson_doc **doc, ob_error *error)
{
    if (size == 0 || size > OB_SAFETENSORS_MAX_HEADER)
        return ob_error_set(error, OB_INVALID, "its JSON %s", size == 0 ? "is empty" : "has more than 100 MB");
    bool is_too_large = false;
    yyjson_read_err fault;
    yyjson_doc *parsed =
        yyjson_read_opts((char *)text, size, 0, &(yyjson_alc){allocate, reallocate, release, &is_too_large}, &fault);
    if (is_too_large)
        return ob_error_set(error, OB_INVALID, "its JSON has too many entries");
    if (fault.code == YYJSON_READ_ERROR_MEMORY_ALLOCATION)
        return ob_error_set(error, OB_NO_MEMORY, "out of memory");
    if (parsed == NULL)
        return ob_error_set(error, OB_INVALID, "its JSON is wrong at byte %zu (%s)", fault.pos, fault.msg);
    yyjson_val *root = yyjson_doc_get_root(parsed);
    ob_status status =
        yyjson_is_obj(root) ? check(root, 1, error) : ob_error_set(error, OB_INVALID, "its JSON is not one object");
    if (status == OB_OK)
        *doc = parsed;
    else
        yyjson_doc_free(parsed);
    return status;
}
