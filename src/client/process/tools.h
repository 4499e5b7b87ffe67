/* What the calls for tools share. */
#pragma once

#include "client/session/thread.h"

/* For calls that are allowed before cuInit. On success the caller holds the lock, and ends with `ob_tool_finish`. */
CUresult ob_tool_begin(ob_thread *thread);
CUresult ob_tool_finish(CUresult result);
