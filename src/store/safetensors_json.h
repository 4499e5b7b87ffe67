/* The JSON of headers and indexes: json-c, less what it forgives, and within limits. */
#pragma once

#include <json-c/json.h>
#include <stdbool.h>

#include "base/error.h"

/* Parses one object. Refuses repeated keys, bad UTF-8 and NULs, each of which could make two readers disagree. */
ob_status ob_safetensors_json_parse(const char *text, size_t size, json_object **object, ob_error *error);

/* The text belongs to `object`. Null if memory has run out. */
const char *ob_safetensors_json_format(json_object *object, size_t *size);

/* Whether `text` is within the parser's limits, so that we never write what we could not read. */
bool ob_safetensors_json_fits(const char *text, size_t size);

bool ob_safetensors_is_utf8(const char *text, size_t size);

/* A member of `object`, if it is there and of that type. */
json_object *ob_safetensors_json_member(json_object *object, const char *key, json_type type);
