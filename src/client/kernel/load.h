/* The command that loads a module or library. The caller holds the client's lock. */
#pragma once

#include "client/kernel/jit.h"
#include "content/digest.h"

/* `images` and `count` are obLoad's, and `digest` is of the images' bytes. Records what it loaded. */
CUresult ob_load(ob_thread *thread, const ob_buffer *images, unsigned count, const ob_digest *digest, ob_jit *jit,
                 bool is_module, ob_handle *handle);
