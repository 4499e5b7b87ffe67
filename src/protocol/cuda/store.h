/* Copies between device memory and the tensor store on the worker's machine. */
#pragma once

#include "protocol/cuda/types.h"

/* A side channel's name and then a token, as protocol/store_side_channel.h has them. */
enum { OB_SIDE_CHANNEL_SIZE = 48 };

/* `runs` has an address and a size for each. Synchronizes the stream, unless there are none. */
CUresult obStoreCopy(const void *channel, const uint64_t *runs, size_t count, int to_device, CUstream stream);
