/* Descriptions of kernels, as the server gives them. The caller holds the client's lock. */
#pragma once

#include "client/model/context.h"

/* Lets the look-up of that kernel be posted. `identity` is its image's, and `history` that of the context it was loaded
 * in. */
void ob_lookup_foresee(ob_thread *thread, uint64_t identity, uint64_t history, const ob_sole_kernel *sole,
                       const ob_parameter *parameters);
