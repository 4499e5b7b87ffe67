/* What the worker knows of a kernel's parameters. */
#pragma once

#include "generated/calls.h"

/* Imports a function or kernel that obDescribeFunction has described, and points into `parameters` as the driver's
 * `kernelParams` does. `*pointers` lasts until this thread's next use of this function. */
CUresult ob_function_unpack(ob_handle handle, const void *parameters, size_t size, CUfunction *function,
                            void ***pointers);
