/* A long diff, compressed for a slow link. Its *frame*, which is all but the changed words, is packed apart from those,
 * so that the codec sees the program's array much as it would in an upload.
 *
 *     packed diff = ob_packed_diff_head, part...
 *     part        = ob_packed_diff_part, bytes      first the frame and then the words, each in pieces
 */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"
#include "base/error.h"

typedef struct ob_packed_diff_head {
    uint32_t frame_size, words_size;
} ob_packed_diff_head;

typedef struct ob_packed_diff_part {
    uint32_t packing, size;
} ob_packed_diff_part;

/* Fills the empty `packed`, and returns true, if the diff gets there sooner that way. A `link_rate` may be zero. */
bool ob_diff_pack(const void *diff, size_t size, double link_rate, ob_buffer *packed);

/* Fills the empty `diff`. `packed` needs no alignment and no trust. OB_INVALID or OB_NO_MEMORY if that fails. */
ob_status ob_diff_unpack(const void *packed, size_t size, ob_buffer *diff);
