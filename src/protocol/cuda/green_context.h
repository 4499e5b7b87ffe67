/* Commands for green contexts. */
#pragma once

#include "protocol/cuda/types.h"

/* The client picks both names: `green`, and `context` for what cuCtxFromGreenCtx gives. It has retained `primary`. */
CUresult obGreenCreate(ob_handle green, ob_handle context, ob_handle primary, CUdevResourceDesc resources,
                       CUdevice device, unsigned flags, unsigned long long *context_id);
CUresult obGreenDestroy(ob_handle green);
