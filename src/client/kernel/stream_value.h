/* Words that a stream writes or waits for, in device memory or in the host's. The caller holds the client's lock. */
#pragma once

#include "client/session/thread.h"

/* One wait or write, of either width. */
CUresult ob_stream_value(ob_thread *thread, CUstreamBatchMemOpType operation, CUstream handle, CUdeviceptr address,
                         cuuint64_t value, unsigned flags);
