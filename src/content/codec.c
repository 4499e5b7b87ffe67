#include "content/codec.h"

#define ZSTD_STATIC_LINKING_ONLY /* for the entropy coder at negative levels */
#include <pthread.h>
#include <stdlib.h>
#include <zstd.h>

#include "base/compiler.h"
#include "content/digest.h"

enum {
    PLANES = 4,
    SAMPLE_RUNS = 4,
    SAMPLE_RUN = 2048,
    SAMPLE = SAMPLE_RUNS * SAMPLE_RUN,
    /* Searching a plane for repeats costs most of the time, and finds only accidents that make it larger. */
    LEVEL_OF_PLANES = -1000,
    LEVEL_OF_WHOLE = 1,
};

struct ob_codec {
    struct ob_codec *next;
    ZSTD_CCtx *packer;
    ZSTD_DCtx *unpacker;
    uint8_t planes[OB_CONTENT_PIECE], buffer[OB_CONTENT_PIECE];
};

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

/* As `frames` frames, one after the other, so that each has a code of its own. */
static size_t pack_frames(ob_codec *codec, int level, size_t frames, const uint8_t *bytes, size_t size, uint8_t *to)
{
    if (codec->packer == NULL && (codec->packer = ZSTD_createCCtx()) == NULL)
        return 0;
    ZSTD_CCtx_reset(codec->packer, ZSTD_reset_session_only);
    ZSTD_CCtx_setParameter(codec->packer, ZSTD_c_compressionLevel, level);
    ZSTD_CCtx_setParameter(codec->packer, ZSTD_c_literalCompressionMode, 1 /* on; its name differs by version */);
    size_t packed = 0, each = size / frames;
    for (size_t i = 0; i < frames; i++) {
        size_t added = ZSTD_compress2(codec->packer, to + packed, size - packed, bytes + i * each,
                                      i + 1 < frames ? each : size - i * each);
        if (ZSTD_isError(added))
            return 0;
        packed += added;
    }
    return packed < size ? packed : 0;
}

size_t ob_codec_pack(ob_codec *codec, ob_packing packing, const uint8_t *bytes, size_t size, uint8_t *to)
{
    if (packing == OB_PACKING_WHOLE)
        return pack_frames(codec, LEVEL_OF_WHOLE, 1, bytes, size, to);
    split(bytes, codec->planes, size);
    return pack_frames(codec, LEVEL_OF_PLANES, PLANES, codec->planes, size, to);
}

ob_packing ob_codec_choose(ob_codec *codec, const uint8_t *bytes, size_t size, double *ratio)
{
    uint8_t sample[SAMPLE];
    if (size > SAMPLE) {
        size_t stride = size / SAMPLE_RUNS / PLANES * PLANES;
        for (size_t i = 0; i < SAMPLE_RUNS; i++)
            memcpy(sample + i * SAMPLE_RUN, bytes + i * stride, SAMPLE_RUN);
        bytes = sample;
        size = SAMPLE;
    }
    ob_packing best = OB_PACKING_NONE;
    size_t least = size;
    for (ob_packing each = OB_PACKING_WHOLE; each < OB_PACKING_COUNT; each++) {
        size_t packed = ob_codec_pack(codec, each, bytes, size, codec->buffer);
        if (packed != 0 && packed < least) {
            best = each;
            least = packed;
        }
    }
    *ratio = size > 0 ? (double)least / (double)size : 1;
    return best;
}

bool ob_codec_unpack(ob_codec *codec, ob_packing packing, const uint8_t *packed, size_t packed_size, uint8_t *to,
                     size_t size)
{
    if ((packing != OB_PACKING_WHOLE && packing != OB_PACKING_PLANES) || size > OB_CONTENT_PIECE)
        return false;
    uint8_t *first = packing == OB_PACKING_PLANES ? codec->planes : to;
    if (ZSTD_decompressDCtx(codec->unpacker, first, size, packed, packed_size) != size)
        return false;
    if (packing == OB_PACKING_PLANES)
        join(codec->planes, to, size);
    return true;
}
