/* A library and its kernels belong to no context, and so to every server. The program holds the handles of the server
 * that was current when it loaded the library, its *home*. The others load copies. The caller holds the lock, and these
 * may pause. */
#pragma once

#include "client/session/thread.h"

/* Each replaces the program's handle with the one that the session of this call knows. A kernel's handle may be a
 * function's instead, which belongs to one context and has no copies. */
CUresult ob_library_copy_here(ob_thread *thread, CUlibrary *handle);
CUresult ob_kernel_copy_here(ob_thread *thread, CUkernel *handle);
