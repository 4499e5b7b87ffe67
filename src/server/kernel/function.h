/* What the worker knows of a kernel's parameters. */
#pragma once

#include "generated/calls.h"

/* Asks the driver, and so loads the function. */
CUresult ob_function_describe(CUfunction function, ob_attributes *attributes, unsigned *count, ob_parameter *parameters,
                              unsigned capacity);

/* Keeps a function's or kernel's parameters for repacking and unpacking. */
CUresult ob_function_keep_layout(ob_handle handle, const ob_parameter *parameters, size_t count);

/* The reverse of ob_function_unpack: lays out what `pointers` point at in `capacity` zeroed bytes. */
CUresult ob_function_repack(ob_handle handle, void **pointers, void *parameters, size_t capacity, size_t *size);

/* The parameters in a list of `extra` that the driver has accepted. Null, or zero, for what it does not give. */
const void *ob_function_find_packed(void *const *extra, size_t *size);

/* Imports a function or kernel that obDescribeFunction has described, and points into `parameters` as the driver's
 * `kernelParams` does. `*pointers` lasts until this thread's next use of this function. */
CUresult ob_function_unpack(ob_handle handle, const void *parameters, size_t size, CUfunction *function,
                            void ***pointers);
