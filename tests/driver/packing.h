/* Picks addresses as NVIDIA's driver 580 was seen to, for the tests that move sessions. The usual test driver gives
 * each allocation pages of its own instead, so that a kernel which strays from one faults. */
#pragma once

#include "driver.h"

/* True in the build that lies in test-driver/packing. */
extern bool td_packs;

/* Addresses from Linux, in whole steps of 32 MiB, which cannot be accessed. Zero if there is no room. */
CUdeviceptr td_range_map(size_t size, CUdeviceptr hint);

/* Whole slots of 2 MiB, which cannot be accessed. Zero if there is no room. */
CUdeviceptr td_slots_take(size_t size, CUdeviceptr hint);
void td_slots_give_back(CUdeviceptr start);

typedef enum td_packing {
    TD_PACKS_BLOCKS,
    TD_PACKS_VARIABLES,
    TD_PACKS_MANAGED,
    TD_PACKS_MANAGED_VARIABLES
} td_packing;

/* Memory. What is smaller than a slot shares one with others of its context and kind. */
CUdeviceptr td_packed_take(CUcontext context, td_packing kind, size_t size);
void td_packed_give_back(CUdeviceptr start);
