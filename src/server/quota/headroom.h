/* Headroom: see protocol/cuda/headroom.h. It counts against the key's limit, and allocations that are mapped nowhere
 * keep it from other processes. Only the client can give it up, since a call that draws on it may be on its way. */
#pragma once

#include "generated/calls.h"

/* Adds up to `wanted`, if that is the current context's device and has plenty free. */
ob_headroom_grant ob_headroom_add(CUdevice device, uint64_t wanted);

/* Calls `allocate`, which takes `size` bytes of the device through `ob_driver`, and sees to it that they are there. */
CUresult ob_headroom_draw(CUdevice device, uint64_t size, CUresult (*allocate)(void *), void *argument);

/* Asks the client to give it back, if another session has lacked it. Never calls the driver. */
void ob_headroom_pass_on_recall(void);
