/* Getting a module's images to the worker. The caller holds the client's lock, and this pauses. */
#pragma once

#include "client/session/thread.h"
#include "content/digest.h"

typedef struct ob_images {
    ob_buffer list; /* for obLoad. It only names the images that went ahead as parcels, so it is no identity */
    unsigned count;
    ob_digest digest; /* of all their bytes */
} ob_images;

/* `image` is what the program gave: an image, or a wrapper of several. `limit` is its size if it came from a file, and
 * else OB_MAX_COMMAND. After success the next command must load them, which frees them in the worker. The caller frees
 * `list` in any case. */
CUresult ob_images_send(ob_thread *thread, const void *image, size_t limit, ob_images *images);
