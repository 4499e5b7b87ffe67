/* Which process a session's client is, so that NVML can show it under its own id. */
#pragma once

#include "protocol/cuda/types.h"

/* `pid_space` is the client's ob_pid_space. */
CUresult obIntroduce(unsigned pid, uint64_t pid_space);

/* The handle that the next command makes gets this name, so that the command can be posted. */
CUresult obNameNext(ob_handle name);
