/* The length of a module image, which the driver's load calls are not told. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What the runtime passes in place of a fat binary (__fatBinC_Wrapper_t in fatbinary_section.h). */
enum { OB_WRAPPER_MAGIC = 0x466243b1, OB_WRAPPER_LINKED = 2 };
typedef struct ob_image_wrapper {
    int32_t magic, version;
    const void *image;
    const void **linked; /* in version OB_WRAPPER_LINKED: the fat binaries that were linked into it, then null */
} ob_image_wrapper;

typedef struct ob_fat_binary_head {
    uint32_t magic;
    uint16_t version;
    uint16_t head_size;
    uint64_t payload_size;
} ob_fat_binary_head;

/* Of a fat binary, a cubin or PTX text, reading no more than `limit` bytes; zero if it does not fit in them. */
size_t ob_image_size(const void *image, size_t limit);

/* Of an image that has a size. */
bool ob_image_is_fat(const void *image);
