/* A bequest is what a supervisor leaves to its successor, the program that it executes in its own place: a JSON object
 * in a memory file, and the open descriptors that this names. docs/internals/restart.md gives the format. */
#pragma once

#include "base/error.h"
#include "base/json.h"
#include "link/core/address.h"

/* The descriptor of the file, and for a predecessor that is executed again, why its successor gave up. */
#define OB_ENV_BEQUEST "OUTBOARD_BEQUEST"
#define OB_ENV_RESTART_FAILURE "OUTBOARD_RESTART_FAILURE"

typedef enum ob_field_kind { OB_FIELD_NUMBER, OB_FIELD_FLAG, OB_FIELD_TEXT, OB_FIELD_BYTES } ob_field_kind;

/* A member of a struct, and its name in a bequest. A list of them ends with a null name. */
typedef struct ob_field {
    const char *name;
    ob_field_kind kind;
    size_t offset, size;
} ob_field;

#define OB_FIELD(name, kind, type, member)                                                                             \
    {                                                                                                                  \
        name, OB_FIELD_##kind, offsetof(type, member), sizeof(((type *)NULL)->member)                                  \
    }

typedef struct ob_bequest {
    int file;
    yyjson_doc *doc;
    yyjson_val *root;
} ob_bequest;

/* ---- Writing. As in json.h, only the end can fail. ---- */

typedef struct ob_bequest_draft {
    ob_json json;
    yyjson_mut_val *root, *descriptors;
} ob_bequest_draft;

void ob_bequest_begin(ob_bequest_draft *draft);
void ob_bequest_put(ob_bequest_draft *draft, yyjson_mut_val *to, const ob_field *fields, const void *from);
void ob_bequest_put_words(ob_bequest_draft *draft, const char *name, char *const *words);

/* Leaves out a negative one. */
void ob_bequest_put_descriptor(ob_bequest_draft *draft, yyjson_mut_val *to, const char *name, int fd);
void ob_bequest_put_listener(ob_bequest_draft *draft, yyjson_mut_val *list, const ob_address *address, int socket);
ob_status ob_bequest_end(ob_bequest_draft *draft, ob_bequest *made, ob_error *error);

/* Replaces this process with the open file `program`, which gets the bequest. `failure` may be null. Returns only if it
 * cannot, with errno set. */
void ob_bequest_execute(const ob_bequest *bequest, int program, char *const *arguments, char *const *environment,
                        const char *failure);

/* ---- Reading. The descriptors stay the bequest's, so that it can be executed again. ---- */

/* Takes over `file`. */
ob_status ob_bequest_open(int file, ob_bequest *bequest, ob_error *error);

/* A field that is missing stays as it is. */
void ob_bequest_get(yyjson_val *from, const ob_field *fields, void *to);

/* -1 if there is none. */
int ob_bequest_descriptor(yyjson_val *from, const char *name);

/* -1, with errno set, on failure. */
int ob_bequest_copy_descriptor(yyjson_val *from, const char *name);

bool ob_bequest_get_address(yyjson_val *listener, ob_address *address);

/* `closes_descriptors` is for the successor, once it has copies of those that it wants. */
void ob_bequest_close(ob_bequest *bequest, bool closes_descriptors);
