/* A JSON document that is being built, with yyjson's own functions or the two below.
 *
 * Those all accept null, so the caller checks none of them. If memory ran out anywhere on the way, the document gives
 * no text, in place of a text with members missing. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <yyjson.h>

typedef struct ob_json {
    yyjson_mut_doc *doc;
    bool ran_out;
} ob_json;

/* `json` must not move until it has ended. */
void ob_json_begin(ob_json *json);

/* These add a JSON null for a null text and for a zero. The text is copied, and the name is not. */
void ob_json_add_text(ob_json *json, yyjson_mut_val *object, const char *name, const char *text);
void ob_json_add_nonzero(ob_json *json, yyjson_mut_val *object, const char *name, uint64_t number);

/* Frees the document, and gives the text of `root`, which the caller frees. Null, with errno ENOMEM, or EILSEQ for a
 * string that is not UTF-8. */
char *ob_json_end(ob_json *json, yyjson_mut_val *root, yyjson_write_flag flags);

/* The same, to stdout. Bytes that are not UTF-8 become U+FFFD. Out of memory, it says so and ends the process. */
void ob_json_print(ob_json *json, yyjson_mut_val *root, yyjson_write_flag flags);
