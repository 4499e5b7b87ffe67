/* Turns a client's JIT options into the driver's two arrays, and back. */
#pragma once

#include "generated/calls.h"

/* Points the log options at `info_log` and `error_log`, which have the sizes that `options` states, and the lists at
 * arrays that last until this call ends. Refuses any other option that holds a pointer. */
CUresult ob_jit_unpack(const ob_jit_options *options, const void *symbols, char *info_log, char *error_log,
                       void *values[OB_MAX_JIT_OPTIONS]);

/* Takes back the values that the driver wrote. */
void ob_jit_repack(ob_jit_options *options, void *const values[OB_MAX_JIT_OPTIONS]);
