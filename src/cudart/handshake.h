/* At start-up the CUDA runtime asks the driver for a keyed hash of facts about the calling process and the devices, and
 * refuses to run unless it matches its own. The facts are this process's, so the server's driver cannot answer. */
#pragma once

#include "generated/calls.h"

/* The three addresses are those that the runtime was given: of its interface table, of the handshake's table, and of
 * the function in it. */
CUresult ob_runtime_handshake(uint32_t version, uint64_t unix_seconds, const void *const addresses[3],
                              uint64_t answer[2]);
