/* The JSON of a safetensors header or of a checkpoint's index, parsed strictly and within limits. */
#pragma once

#include <yyjson.h>

#include "base/error.h"

/* Parses one object. Refuses repeated names, bad UTF-8 and NULs, each of which could make two readers disagree. */
ob_status ob_safetensors_json_parse(const char *text, size_t size, yyjson_doc **doc, ob_error *error);

/* The names of an object's members, sorted. yyjson's own look-up goes through the members one by one. */
typedef struct ob_json_names {
    yyjson_val **sorted; /* the caller frees it. Null if memory ran out */
    size_t count;
} ob_json_names;

ob_json_names ob_json_names_sort(yyjson_val *object);

/* The place of `name` in `sorted`, or null. */
yyjson_val **ob_json_names_find(const ob_json_names *names, const char *name);
