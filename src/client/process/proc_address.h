/* The table behind cuGetProcAddress. */
#pragma once

#include <stddef.h>

typedef struct ob_procedure {
    const char *name; /* without a version suffix */
    int since;        /* the first CUDA version that gets this form */
    void *plain, *per_thread;
} ob_procedure;

/* Generated; sorted by name, then by version. */
extern const ob_procedure ob_procedures[];
extern const size_t ob_procedure_count;
