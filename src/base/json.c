#include "base/json.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"

static void *reallocate(void *json, void *old, size_t old_size, size_t size)
{
    (void)old_size;
    void *memory = realloc(old, size);
    ((ob_json *)json)->ran_out |= memory == NULL;
    return memory;
}

static void *allocate(void *json, size_t size)
{
    return reallocate(json, NULL, 0, size);
}

static void release(void *json, void *memory)
{
    (void)json;
    free(memory);
}

void ob_json_begin(ob_json *json)
{
    json->ran_out = false;
    json->doc = yyjson_mut_doc_new(&(yyjson_alc){allocate, reallocate, release, json});
}

void ob_json_add_text(ob_json *json, yyjson_mut_val *object, const char *name, const char *text)
{
    if (text != NULL)
        yyjson_mut_obj_add_strcpy(json->doc, object, name, text);
    else
        yyjson_mut_obj_add_null(json->doc, object, name);
}

void ob_json_add_nonzero(ob_json *json, yyjson_mut_val *object, const char *name, uint64_t number)
{
    if (number != 0)
        yyjson_mut_obj_add_uint(json->doc, object, name, number);
    else
        yyjson_mut_obj_add_null(json->doc, object, name);
}

char *ob_json_end(ob_json *json, yyjson_mut_val *root, yyjson_write_flag flags)
{
    yyjson_write_err fault = {0};
    char *text = json->ran_out ? NULL : yyjson_mut_val_write_opts(root, flags, NULL, NULL, &fault);
    yyjson_mut_doc_free(json->doc);
    if (text == NULL)
        errno = fault.code == YYJSON_WRITE_ERROR_INVALID_STRING ? EILSEQ : ENOMEM;
    return text;
}

void ob_json_print(ob_json *json, yyjson_mut_val *root, yyjson_write_flag flags)
{
    char *text = ob_json_end(json, root, flags | YYJSON_WRITE_ALLOW_INVALID_UNICODE | YYJSON_WRITE_ESCAPE_UNICODE);
    if (text == NULL) {
        ob_log("out of memory");
        exit(EXIT_FAILURE);
    }
    puts(text);
    free(text);
}
