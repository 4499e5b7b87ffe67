/* The modules and libraries that the session has loaded. Wrappers in `ob_driver` keep each one's image. */
#pragma once

#include "server/move/symbols.h"

typedef struct ob_code {
    struct ob_code *next;
    unsigned references;
    uint64_t serial;
    void *real;
    ob_handle name, context;  /* a library has no context */
    _Atomic bool is_unloaded; /* it stays loaded until a hold that finds this false has ended: contexts.h */
    ob_draft load;            /* its options and images, as they cross */

    /* For the thread that moves the session. */
    bool is_read;
    ob_symbols symbols;
} ob_code;

void ob_code_start(void);

/* After a command that may have loaded code, on its thread. */
void ob_code_note_names(void);
void ob_code_forget_context(ob_handle context);

typedef struct ob_code_list {
    ob_code **each; /* oldest first, with their symbols read */
    size_t count;
} ob_code_list;

/* These are for the thread that moves the session, and do not call the driver. */
ob_status ob_code_list_all(ob_code_list *list, ob_error *error);
void ob_code_list_free(ob_code_list *list);
ob_status ob_code_check(ob_error *error);

/* For the worker that arrives: repeats a load, in the current context unless `context` is zero. */
void ob_code_load(ob_handle name, ob_handle context, ob_reader load);
