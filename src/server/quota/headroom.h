/* Headroom: see protocol/cuda/headroom.h. It counts against the key's limit, and allocations that are mapped nowhere
 * keep it from other processes. Only the client can give it up, since a call that draws on it may be on its way. */
#pragma once

#include "generated/calls.h"

/* As in ob_headroom_grant. It is known only for the current context's device. */
uint64_t ob_headroom_allowance(CUdevice device);

/* Whether more memory may be held ahead now, as headroom or in spare blocks. */
bool ob_headroom_is_welcome(void);

/* Adds up to `wanted`, within the allowance. */
ob_headroom_grant ob_headroom_add(CUdevice device, uint64_t wanted);

/* For a session that arrives: holds what another worker had promised. */
bool ob_headroom_promise(CUdevice device, uint64_t size);

/* Calls `allocate`, which takes `size` bytes of the device through `ob_driver`, and sees to it that they are there. */
CUresult ob_headroom_draw(CUdevice device, uint64_t size, CUresult (*allocate)(void *), void *argument);

/* Asks the client to give back all that is held ahead, if another session has lacked it. Never calls the driver. */
void ob_headroom_pass_on_recall(void);
