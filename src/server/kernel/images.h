/* The images of a module that is to be loaded. Large ones arrive first, as parcels. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"

typedef struct ob_images {
    const void **list; /* ends in null; null if an image is missing or cut short */
    ob_buffer taken;
} ob_images;

/* From obLoad's arguments, for the running call. Free the result even if it has no list. */
ob_images ob_images_take(const void *wire, size_t size, unsigned count);

/* From obLinkAdd's: any bytes, or null. They last until `images`, which starts as zeroes, is freed. */
const void *ob_images_take_input(const void *wire, size_t size, ob_images *images, size_t *length);

void ob_images_free(ob_images *images);

/* Whether part of an image has come, and its load has not. */
bool ob_images_are_waiting(void);
