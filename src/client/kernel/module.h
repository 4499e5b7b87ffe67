/* Loading modules and libraries. The caller holds the lock. */
#pragma once

#include "client/session/thread.h"

typedef struct ob_load_request {
    const void *image;
    const char *path; /* if not null, of the file that holds the image */
    unsigned option_count;
    CUjit_option *keys;
    void **values;
    CUmodule *module; /* or, if null: */
    CUlibrary *library;
} ob_load_request;

/* On the session of this call. */
CUresult ob_code_load(ob_thread *thread, const ob_load_request *request);
