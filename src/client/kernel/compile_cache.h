/* The cache of compiled code that NVRTC and nvJitLink expect of a driver. They compile on the client, so it lies on the
 * client's disk. These are slots of an undocumented table; after any failure, the caller just compiles. */
#pragma once

#include <cuda.h>

#include "content/digest.h"

/* Names what compiling `input` with `options` gives. */
CUresult ob_compile_cache_make_key(ob_digest **key, unsigned stage, const void *input, unsigned size,
                                   const char *options);
CUresult ob_compile_cache_free_key(ob_digest *key);

/* The libraries pass zero for `flags`, and nothing else is accepted. */
CUresult ob_compile_cache_get(const ob_digest *key, unsigned flags, void **output, unsigned *size);
CUresult ob_compile_cache_free_output(void *output);
CUresult ob_compile_cache_put(const ob_digest *key, unsigned flags, const void *output, unsigned size);
