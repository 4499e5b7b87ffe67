/* The command that loads a module or library. The caller holds the client's lock. */
#pragma once

#include "client/kernel/images.h"
#include "client/kernel/jit.h"

/* Records what it loaded. */
CUresult ob_load(ob_thread *thread, const ob_images *images, ob_jit *jit, bool is_module, ob_handle *handle);
