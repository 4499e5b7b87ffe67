/* What the driver knows of an address. */
#pragma once

#include "generated/calls.h"

void ob_memory_describe(CUdeviceptr address, ob_memory_facts *facts);

/* Differs between allocations, even at one address; zero if there is none. */
uint64_t ob_memory_buffer_id(CUdeviceptr address);
