/* The program's JIT options, on their way to the worker and back. */
#pragma once

#include "generated/calls.h"

typedef struct ob_jit {
    ob_jit_options options;
    char *info_log, *error_log; /* the program's buffers, or null */
} ob_jit;

CUresult ob_jit_pack(unsigned count, const CUjit_option *keys, void *const *values, ob_jit *jit);

/* Writes what the driver reported, such as the length of each log, into the program's `values`. */
void ob_jit_report(const ob_jit *jit, void **values);
