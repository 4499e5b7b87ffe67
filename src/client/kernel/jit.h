/* The program's JIT options, on their way to the worker and back. */
#pragma once

#include "client/session/thread.h"

typedef struct ob_jit {
    ob_jit_options options;     /* for the worker to read and overwrite */
    ob_buffer symbols;          /* the caller frees this, whatever `ob_jit_pack` returned */
    char *info_log, *error_log; /* the program's buffers, or null */
    void **values;              /* the program's array */
    ob_jit_options shown;       /* what that array holds */
} ob_jit;

CUresult ob_jit_pack(ob_thread *thread, unsigned count, const CUjit_option *keys, void **values, ob_jit *jit);

/* Writes what the driver reported in `jit->options`, such as the length of each log, into the program's array. */
void ob_jit_report(ob_jit *jit);
