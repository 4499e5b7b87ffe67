/* Cutting a fat binary down to the entries that some GPUs could use. The driver still chooses among those that are
 * left, so an entry goes only if it is certain not to be chosen. docs/internals/cache.md has the rules. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "protocol/cubin.h"
#include "protocol/messages.h"

typedef struct ob_code_targets {
    unsigned count;                         /* zero if they are not known */
    unsigned architectures[OB_MAX_DEVICES]; /* 90 for sm_90 */
    bool keep_alternatives;                 /* the driver may compile even where it has a cubin */
} ob_code_targets;

/* These take any `size` bytes. */

/* Returns the size of what is left, and writes that to `to` unless it is null. Zero if the image must go whole: it is
 * no fat binary, some of it is not understood, or all of it is needed. */
size_t ob_fat_binary_trim(const void *image, size_t size, const ob_code_targets *targets, uint8_t *to);

/* Whether the driver will take a cubin as it is for every target, and so has no use for what that was linked from. */
bool ob_fat_binary_is_ready(const void *image, size_t size, const ob_code_targets *targets);

/* Reads an image that is a cubin for just this architecture, or a fat binary with exactly one such. Null for any other,
 * and if that would mean unpacking more than `largest` bytes. */
ob_cubin *ob_image_read_cubin(const void *image, size_t size, unsigned architecture, size_t largest);

/* Calls `visit` for each cubin and PTX text that the driver may choose, unpacked. False if some of the image is not
 * understood, or it must be linked. */
bool ob_fat_binary_visit(const void *image, size_t size, const ob_code_targets *targets,
                         void (*visit)(void *argument, const uint8_t *code, size_t size), void *argument);
