/* The handles of a session. The client only ever sees tokens, so no pointer of its choosing reaches NVML. */
#pragma once

#include "protocol/nvml.h"

/* The handle behind a token of this type, or null. */
void *ob_nvml_handle_find(uint64_t token, ob_nvml_handle_type type);

/* The token for a handle that NVML gave out, the same each time; 0 when out of memory. */
uint64_t ob_nvml_handle_token(void *handle, ob_nvml_handle_type type);

void ob_nvml_handle_forget(uint64_t token);
void ob_nvml_handle_forget_all(void);
