/* Describing a kernel before it is looked up. */
#pragma once

#include "generated/calls.h"

/* Leaves `sole` zeroed unless the library or module has exactly one kernel. */
void ob_describe_sole_kernel(ob_handle code, ob_sole_kernel *sole, ob_parameter *parameters);
