/* GPU core dumps. The driver writes to a nameless file of this worker's and does not abort; the client does the rest.
 */
#pragma once

#include "generated/calls.h"

/* Before cuInit, with the client's CUDA_ENABLE_COREDUMP_ON_EXCEPTION and CUDA_COREDUMP_GENERATION_FLAGS, or null. */
bool ob_core_dump_take_variables(const char *enable, const char *flags);

/* Before a new context, or the current one, is given these flags. */
CUresult ob_core_dump_prepare_for(unsigned context_flags, bool of_current_context);

/* Waits until the dump that the driver is writing is whole, and sends it. Call before the client hears of a fault. */
void ob_core_dump_send(ob_handle context);

/* The same after a synchronize, which may succeed in spite of a fault. Costs one load if dumps are off. */
void ob_core_dump_send_if_begun(ob_handle context);
