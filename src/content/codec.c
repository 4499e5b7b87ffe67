#include "content/codec.h"

#define ZSTD_STATIC_LINKING_ONLY /* for the entropy coder at negative levels */
#include <pthread.h>
#include <stdlib.h>
#include <zstd.h>

#include "base/compiler.h"
#include "content/digest.h"
#include "content/palette.h"

#define NEXT_TO_NOTHING 0.02 /* a share of the size that is not worth improving on */
#define CLEAR_LEAD 0.8       /* which palettes need, since a sample flatters them and wrongs the others */

enum {
    PLANES = 4,
    SAMPLE_RUNS = 4,
    SAMPLE_RUN = 2048,
    SAMPLE = SAMPLE_RUNS * SAMPLE_RUN,
    PALETTE_RUN = 2 * SAMPLE_RUN, /* enough wide elements for them to repeat */
    WIDEST_ELEMENT = 8,
    /* Searching a plane for repeats costs most of the time, and finds only accidents that make it larger. */
    LEVEL_OF_PLANES = -1000,
    LEVEL_OF_WHOLE = 1,
};

struct ob_codec {
    struct ob_codec *next;
    ZSTD_CCtx *packer;
    ZSTD_DCtx *unpacker;
    uint8_t planes[OB_CONTENT_PIECE], buffer[OB_CONTENT_PIECE], trial[OB_CONTENT_PIECE];
    ob_palette palette;
};

/* Starts OB_PACKING_PALETTE. Each stream follows as one zstd frame. */
typedef struct palette_head {
    uint32_t width, packed_sizes[OB_PALETTE_STREAMS];
} palette_head;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_codec *spares;

ob_codec *ob_codec_borrow(void)
{
    pthread_mutex_lock(&lock);
    ob_codec *codec = spares;
    if (codec != NULL)
        spares = codec->next;
    pthread_mutex_unlock(&lock);
    if (codec != NULL || (codec = calloc(1, sizeof *codec)) == NULL)
        return codec;
    /* Here, so that unpacking fails only for bad bytes. */
    if ((codec->unpacker = ZSTD_createDCtx()) != NULL)
        return codec;
    free(codec);
    return NULL;
}

void ob_codec_return(ob_codec *codec)
{
    if (codec == NULL)
        return;
    pthread_mutex_lock(&lock);
    codec->next = spares;
    spares = codec;
    pthread_mutex_unlock(&lock);
}

uint8_t *ob_codec_buffer(ob_codec *codec)
{
    return codec->buffer;
}

/* The compiler makes vector code of these two. Bytes past the last whole group stay at the end. */
static void split(const uint8_t *restrict from, uint8_t *restrict to, size_t size)
{
    size_t count = size / PLANES;
    for (size_t i = 0; i < count; i++)
        for (size_t plane = 0; plane < PLANES; plane++)
            to[plane * count + i] = from[i * PLANES + plane];
    memcpy(to + count * PLANES, from + count * PLANES, size % PLANES);
}

static void join(const uint8_t *restrict from, uint8_t *restrict to, size_t size)
{
    size_t count = size / PLANES;
    for (size_t i = 0; i < count; i++)
        for (size_t plane = 0; plane < PLANES; plane++)
            to[i * PLANES + plane] = from[plane * count + i];
    memcpy(to + count * PLANES, from + count * PLANES, size % PLANES);
}

/* Zero if it needs more than `room`. */
static size_t pack_frame(ob_codec *codec, int level, const uint8_t *bytes, size_t size, uint8_t *to, size_t room)
{
    if (codec->packer == NULL && (codec->packer = ZSTD_createCCtx()) == NULL)
        return 0;
    ZSTD_CCtx_reset(codec->packer, ZSTD_reset_session_only);
    ZSTD_CCtx_setParameter(codec->packer, ZSTD_c_compressionLevel, level);
    ZSTD_CCtx_setParameter(codec->packer, ZSTD_c_literalCompressionMode, 1 /* on; its name differs by version */);
    size_t packed = ZSTD_compress2(codec->packer, to, room, bytes, size);
    return ZSTD_isError(packed) ? 0 : packed;
}

/* A frame for each plane, so that each has a code of its own. */
static size_t pack_planes(ob_codec *codec, const uint8_t *bytes, size_t size, uint8_t *to)
{
    split(bytes, codec->planes, size);
    size_t packed = 0, each = size / PLANES;
    for (size_t i = 0; i < PLANES; i++) {
        size_t added = pack_frame(codec, LEVEL_OF_PLANES, codec->planes + i * each,
                                  i + 1 < PLANES ? each : size - i * each, to + packed, size - packed);
        if (added == 0)
            return 0;
        packed += added;
    }
    return packed;
}

/* Copies runs from all over the bytes, or all of those if they are few. Returns the size of the sample. */
static size_t take_sample(const uint8_t *bytes, size_t size, size_t run, uint8_t *sample)
{
    if (size <= SAMPLE_RUNS * run) {
        memcpy(sample, bytes, size);
        return size;
    }
    size_t stride = size / SAMPLE_RUNS / WIDEST_ELEMENT * WIDEST_ELEMENT;
    for (size_t i = 0; i < SAMPLE_RUNS; i++)
        memcpy(sample + i * run, bytes + i * stride, run);
    return SAMPLE_RUNS * run;
}

/* Leaves its sample in `planes`. */
static unsigned guess_width(ob_codec *codec, const uint8_t *bytes, size_t size, size_t *sample_size)
{
    *sample_size = take_sample(bytes, size, PALETTE_RUN, codec->planes);
    size_t run = ob_min(*sample_size, PALETTE_RUN);
    return run > 0 ? ob_palette_guess_width(&codec->palette, codec->planes, run, *sample_size / run) : 0;
}

static size_t pack_with_palettes(ob_codec *codec, unsigned width, const uint8_t *bytes, size_t size, uint8_t *to)
{
    palette_head head = {.width = width};
    size_t packed = sizeof head;
    if (width == 0 || size <= packed || !ob_palette_split(&codec->palette, width, bytes, size, size / 4))
        return 0;
    for (ob_palette_stream each = 0; each < OB_PALETTE_STREAMS; each++) {
        head.packed_sizes[each] = (uint32_t)pack_frame(codec, LEVEL_OF_WHOLE, codec->palette.streams[each],
                                                       codec->palette.sizes[each], to + packed, size - packed);
        if (head.packed_sizes[each] == 0)
            return 0;
        packed += head.packed_sizes[each];
    }
    memcpy(to, &head, sizeof head);
    return packed;
}

size_t ob_codec_pack(ob_codec *codec, ob_packing packing, const uint8_t *bytes, size_t size, uint8_t *to)
{
    size_t packed;
    if (packing == OB_PACKING_WHOLE)
        packed = pack_frame(codec, LEVEL_OF_WHOLE, bytes, size, to, size);
    else if (packing == OB_PACKING_PLANES)
        packed = pack_planes(codec, bytes, size, to);
    else
        packed = pack_with_palettes(codec, guess_width(codec, bytes, size, &(size_t){0}), bytes, size, to);
    return packed < size ? packed : 0;
}

size_t ob_codec_pack_smaller(ob_codec *codec, ob_packing packing, const uint8_t *bytes, size_t size, uint8_t *to,
                             size_t size_to_beat)
{
    size_t packed = ob_codec_pack(codec, packing, bytes, size, codec->trial);
    if (packed >= size_to_beat)
        return 0;
    memcpy(to, codec->trial, packed);
    return packed;
}

/* It takes the sample's values to be nearly all that there are, so that the palettes do not grow with the size. */
static double estimate_palettes(ob_codec *codec, const uint8_t *bytes, size_t size)
{
    size_t sample_size;
    unsigned width = guess_width(codec, bytes, size, &sample_size);
    if (width == 0 || !ob_palette_split(&codec->palette, width, codec->planes, sample_size, SIZE_MAX))
        return 1;
    double ratio = 0;
    for (ob_palette_stream each = 0; each < OB_PALETTE_STREAMS; each++) {
        size_t plain = codec->palette.sizes[each];
        ratio += each == OB_PALETTE_DIRECTORY ? (double)plain / (double)size
                                              : (double)pack_frame(codec, LEVEL_OF_WHOLE, codec->palette.streams[each],
                                                                   plain, codec->trial, sizeof codec->trial) /
                                                    (double)sample_size;
    }
    return ratio < 1 ? ratio : 1;
}

void ob_codec_estimate(ob_codec *codec, const uint8_t *bytes, size_t size, double ratios[OB_PACKING_COUNT])
{
    uint8_t sample[SAMPLE];
    size_t sample_size = take_sample(bytes, size, SAMPLE_RUN, sample);
    ratios[OB_PACKING_NONE] = 1;
    for (ob_packing each = OB_PACKING_WHOLE; each <= OB_PACKING_PLANES; each++) {
        size_t packed = ob_codec_pack(codec, each, sample, sample_size, codec->trial);
        ratios[each] = packed != 0 ? (double)packed / (double)sample_size : 1;
    }
    double to_beat =
        ratios[ratios[OB_PACKING_WHOLE] < ratios[OB_PACKING_PLANES] ? OB_PACKING_WHOLE : OB_PACKING_PLANES];
    double ratio = to_beat > NEXT_TO_NOTHING ? estimate_palettes(codec, bytes, size) : 1;
    ratios[OB_PACKING_PALETTE] = ratio < CLEAR_LEAD * to_beat ? ratio : 1;
}

static bool unpack_with_palettes(ob_codec *codec, const uint8_t *packed, size_t packed_size, uint8_t *to, size_t size)
{
    palette_head head;
    size_t used = sizeof head;
    if (packed_size < used)
        return false;
    memcpy(&head, packed, sizeof head);
    for (ob_palette_stream each = 0; each < OB_PALETTE_STREAMS; used += head.packed_sizes[each++]) {
        if (head.packed_sizes[each] > packed_size - used)
            return false;
        codec->palette.sizes[each] =
            ZSTD_decompressDCtx(codec->unpacker, codec->palette.streams[each], OB_PALETTE_STREAM_ROOM, packed + used,
                                head.packed_sizes[each]);
        if (ZSTD_isError(codec->palette.sizes[each]))
            return false;
    }
    return used == packed_size && ob_palette_join(&codec->palette, head.width, to, size);
}

bool ob_codec_unpack(ob_codec *codec, ob_packing packing, const uint8_t *packed, size_t packed_size, uint8_t *to,
                     size_t size)
{
    if (packing < OB_PACKING_WHOLE || packing >= OB_PACKING_COUNT || size > OB_CONTENT_PIECE)
        return false;
    if (packing == OB_PACKING_PALETTE)
        return unpack_with_palettes(codec, packed, packed_size, to, size);
    uint8_t *first = packing == OB_PACKING_PLANES ? codec->planes : to;
    if (ZSTD_decompressDCtx(codec->unpacker, first, size, packed, packed_size) != size)
        return false;
    if (packing == OB_PACKING_PLANES)
        join(codec->planes, to, size);
    return true;
}
