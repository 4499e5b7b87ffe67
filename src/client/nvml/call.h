/* Makes one NVML call from the client: packs its arguments as the generated table says, waits for the server, and
 * copies the results back. */
#pragma once

#include <nvml.h>

#include "protocol/nvml.h"

/* Runs ob_nvml_functions[index] on the server. `parameters` has each pointer parameter, and the address of each other.
 */
nvmlReturn_t ob_nvml_call(size_t index, void *const *parameters);

/* A copy that lasts as long as the process, as NVML's own strings do, of the label that `token` names in the reply.
 * Null if there is none. Needs the session's lock. */
const char *ob_nvml_label(const ob_nvml_message *reply, uint64_t token);

/* The same on one server: that of the call's handles, else `*server`, which is set to the one that was asked. */
nvmlReturn_t ob_nvml_call_on(size_t *server, size_t index, void *const *parameters);
