/* What the worker knows of a kernel's parameters. */
#pragma once

#include "generated/calls.h"

/* The reverse of the next: lays out what `pointers` point at in `capacity` zeroed bytes. */
CUresult ob_function_repack(ob_handle handle, void **pointers, void *parameters, size_t capacity, size_t *size);

/* Imports a function or kernel that obDescribeFunction has described, and points into `parameters` as the driver's
 * `kernelParams` does. `*pointers` lasts until this thread's next use of this function. */
CUresult ob_function_unpack(ob_handle handle, const void *parameters, size_t size, CUfunction *function,
                            void ***pointers);
