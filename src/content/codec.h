/* Compressing one piece, of at most OB_CONTENT_PIECE bytes. Any thread may call these. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum ob_packing {
    OB_PACKING_NONE,
    OB_PACKING_WHOLE, /* zstd: for code, text and whatever repeats itself */
    /* Every fourth byte together, then zstd's entropy coder on each of the four planes. The signs and exponents of
     * 16-bit and 32-bit floats are predictable, but only once they are apart from the mantissas. */
    OB_PACKING_PLANES,
    OB_PACKING_PALETTE, /* palette.h, then zstd on each stream: for arrays with few distinct values */
    OB_PACKING_COUNT,
} ob_packing;

/* The work space of one thread at a time. */
typedef struct ob_codec ob_codec;

/* Null when out of memory. */
ob_codec *ob_codec_borrow(void);
void ob_codec_return(ob_codec *codec);

/* Tries each packing on a sample, and gives the share of its size that each left: 1 for one that is no use. */
void ob_codec_estimate(ob_codec *codec, const uint8_t *bytes, size_t size, double ratios[OB_PACKING_COUNT]);

/* Returns the packed size, which is less than `size`, or else zero. `to` has room for `size` bytes. */
size_t ob_codec_pack(ob_codec *codec, ob_packing packing, const uint8_t *bytes, size_t size, uint8_t *to);

/* As ob_codec_pack, but leaves `to` alone and returns zero unless the result is less than `size_to_beat`. */
size_t ob_codec_pack_smaller(ob_codec *codec, ob_packing packing, const uint8_t *bytes, size_t size, uint8_t *to,
                             size_t size_to_beat);

/* False unless these bytes, which may be anything, unpack to just `size`. */
bool ob_codec_unpack(ob_codec *codec, ob_packing packing, const uint8_t *packed, size_t packed_size, uint8_t *to,
                     size_t size);

/* OB_CONTENT_PIECE bytes for the borrower's own use. */
uint8_t *ob_codec_buffer(ob_codec *codec);
