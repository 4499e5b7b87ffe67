/* Describing a kernel before it is looked up. */
#pragma once

#include "generated/calls.h"

/* Lists the kernels of a library or module as obLoad does. `*size` starts at zero. */
void ob_foresee_kernels(ob_handle code, unsigned most, size_t *size, uint8_t *list);
