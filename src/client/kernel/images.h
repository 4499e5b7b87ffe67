/* Getting code to the worker, less what its GPUs cannot use. The caller holds the client's lock, and these pause. */
#pragma once

#include "client/session/thread.h"
#include "content/digest.h"

typedef struct ob_images {
    ob_buffer list; /* for obLoad. It only names the images that went ahead as parcels, so it is no identity */
    unsigned count;
    ob_digest digest; /* of all the bytes that the driver gets */
    bool is_inline;   /* there is one image, and the list holds it */
    bool is_fat;      /* the first is a fat binary */
    bool is_ready;    /* it is the only one, and has a cubin for each GPU */
    const void *sole; /* the program's own bytes, if there is one image */
    size_t sole_size;
} ob_images;

/* `image` is what the program gave: an image, or a wrapper of several. `limit` is its size if it came from a file, and
 * else OB_MAX_COMMAND. After success the next command must load them, which frees them in the worker. The caller frees
 * `list` in any case. */
CUresult ob_images_send(ob_thread *thread, const void *image, size_t limit, bool is_module,
                        const ob_jit_options *options, ob_images *images);

/* The same for an input of the linker, which may be any bytes, and has both its own options and the link's. It sets no
 * digest. */
CUresult ob_images_send_input(ob_thread *thread, CUjitInputType type, const void *input, size_t size,
                              const ob_jit_options *own, const ob_jit_options *of_link, ob_images *images);
