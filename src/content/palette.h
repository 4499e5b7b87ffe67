/* A lossless transform for arrays with few distinct values: images that were 8-bit, labels, masks, quantized weights.
 * It cuts an array into segments. Each has a palette, which is its distinct values in order, and each element becomes
 * its rank there, or the step from an earlier element's rank. The result is three streams for an entropy coder. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "content/digest.h"

typedef enum ob_palette_stream {
    OB_PALETTE_DIRECTORY, /* each segment's head and palette, and then the bytes past the last whole element */
    OB_PALETTE_LOW,       /* a byte for each element */
    OB_PALETTE_HIGH,      /* another for each element of a segment with over 256 values */
    OB_PALETTE_STREAMS,
} ob_palette_stream;

enum { OB_PALETTE_STREAM_ROOM = OB_CONTENT_PIECE / 2, OB_PALETTE_MAX_VALUES = 4096, OB_PALETTE_SLOT_BITS = 14 };

/* The work space of one thread at a time. It starts as zeroes. */
typedef struct ob_palette {
    size_t sizes[OB_PALETTE_STREAMS];
    uint8_t streams[OB_PALETTE_STREAMS][OB_PALETTE_STREAM_ROOM];

    /* The rest is palette.c's. */
    size_t count;
    uint16_t slots[1 << OB_PALETTE_SLOT_BITS]; /* a hash table of places in `values`, counted from one */
    struct ob_palette_value {
        uint64_t bits, order;
        uint16_t slot, place;
    } values[OB_PALETTE_MAX_VALUES];
    uint16_t ranks[OB_PALETTE_STREAM_ROOM];
} ob_palette;

/* The size of an element, 2, 4 or 8, if each of these runs of bytes repeats its values. Else zero. */
unsigned ob_palette_guess_width(ob_palette *work, const uint8_t *runs, size_t run_size, size_t run_count);

/* Fills the streams from at most OB_CONTENT_PIECE bytes. False if the directory would pass `most` bytes. */
bool ob_palette_split(ob_palette *work, unsigned width, const uint8_t *bytes, size_t size, size_t most);

/* False unless the streams and the width, which may be anything, make just `size` bytes. */
bool ob_palette_join(ob_palette *work, unsigned width, uint8_t *to, size_t size);
