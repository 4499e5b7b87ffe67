/* What the memsets of each width are restated as. An element has `element` bytes. The caller holds the client's lock.
 */
#pragma once

#include "client/session/thread.h"

CUresult ob_memset(ob_thread *thread, CUdeviceptr to, unsigned value, size_t element, size_t count, CUstream stream,
                   bool blocking);
CUresult ob_memset_rows(ob_thread *thread, CUdeviceptr to, size_t pitch, unsigned value, size_t element, size_t width,
                        size_t height, CUstream stream, bool blocking);
