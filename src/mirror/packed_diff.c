#include "mirror/packed_diff.h"

#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"
#include "content/cost_model.h"
#include "content/digest.h"
#include "mirror/diff.h"

enum { SMALLEST_DIFF = 16 << 10, SMALLEST_PART = 1024, DIFFS_IN_A_LONG_UPDATE = 8 };

typedef struct cursor {
    uint8_t *at, *end;
} cursor;

static cursor cursor_over(const void *bytes, size_t size)
{
    return (cursor){(uint8_t *)bytes, (uint8_t *)bytes + size};
}

static size_t left_in(const cursor *own)
{
    return (size_t)(own->end - own->at);
}

static inline bool pass(cursor *from, cursor *to, size_t size)
{
    if (ob_unlikely(left_in(from) < size || left_in(to) < size))
        return false;
    to->at = mempcpy(to->at, from->at, size);
    from->at += size;
    return true;
}

static inline bool take(cursor *from, void *value, size_t size)
{
    return pass(from, &(cursor){value, (uint8_t *)value + size}, size);
}

static inline bool pass_and_read(cursor *from, cursor *to, void *value, size_t size)
{
    cursor ahead = *from;
    return take(&ahead, value, size) && pass(from, to, size);
}

/* Splits a diff if both sources are one cursor, and joins one if both targets are. */
static bool transcribe(cursor *frame_from, cursor *frame_to, cursor *words_from, cursor *words_to)
{
    bool is_whole = pass(frame_from, frame_to, sizeof(ob_diff_header));
    while (is_whole && left_in(frame_from) > 0) {
        ob_diff_run run;
        is_whole = pass_and_read(frame_from, frame_to, &run, sizeof run);
        for (uint64_t line = 0, mask; is_whole && line < run.lines; line++)
            is_whole = pass_and_read(frame_from, frame_to, &mask, sizeof mask) &&
                       pass(words_from, words_to, ob_mask_words(mask) * sizeof(uint64_t));
    }
    return is_whole && left_in(words_from) == 0;
}

static bool pack_pieces(ob_codec *codec, ob_transfer_facts facts, const uint8_t *bytes, size_t size, cursor *to)
{
    for (size_t done = 0; done < size; done += facts.size) {
        size_t packed_size = facts.size = ob_min(size - done, OB_CONTENT_PIECE);
        ob_packing packing = facts.size >= SMALLEST_PART
                                 ? ob_cost_pack(codec, &facts, bytes + done, ob_codec_buffer(codec), &packed_size)
                                 : OB_PACKING_NONE;
        ob_packed_diff_part part = {packing, (uint32_t)packed_size};
        cursor head = cursor_over(&part, sizeof part);
        cursor body = cursor_over(packing != OB_PACKING_NONE ? ob_codec_buffer(codec) : bytes + done, packed_size);
        if (!pass(&head, to, sizeof part) || !pass(&body, to, packed_size))
            return false;
    }
    return true;
}

bool ob_diff_pack(const void *diff, size_t size, double link_rate, ob_buffer *packed)
{
    if (size < SMALLEST_DIFF)
        return false;
    /* One is packed while the one before it crosses. */
    size_t total = ((const ob_diff_header *)diff)->follows ? DIFFS_IN_A_LONG_UPDATE * size : size;
    ob_transfer_facts facts = {ob_min(size, OB_CONTENT_PIECE), total, link_rate, 1, 1};
    if (!ob_cost_may_pack(&facts))
        return false;
    uint8_t *apart = malloc(2 * size);
    ob_codec *codec = apart != NULL && ob_buffer_extend(packed, size) != NULL ? ob_codec_borrow() : NULL;
    bool is_smaller = codec != NULL;
    if (is_smaller) {
        cursor from = cursor_over(diff, size), frame = cursor_over(apart, size),
               words = cursor_over(apart + size, size);
        cursor to = cursor_over(packed->bytes + sizeof(ob_packed_diff_head), size - sizeof(ob_packed_diff_head));
        is_smaller = transcribe(&from, &frame, &from, &words);
        ob_packed_diff_head head = {(uint32_t)(size - left_in(&frame)), (uint32_t)(size - left_in(&words))};
        memcpy(packed->bytes, &head, sizeof head);
        is_smaller = is_smaller && pack_pieces(codec, facts, apart, head.frame_size, &to) &&
                     pack_pieces(codec, facts, apart + size, head.words_size, &to);
        packed->size = size - left_in(&to);
        ob_codec_return(codec);
    }
    free(apart);
    return is_smaller;
}

static bool unpack_pieces(ob_codec *codec, cursor *from, cursor to)
{
    for (size_t size; (size = ob_min(left_in(&to), OB_CONTENT_PIECE)) > 0; to.at += size) {
        ob_packed_diff_part part;
        if (!take(from, &part, sizeof part) || part.size > left_in(from))
            return false;
        if (part.packing == OB_PACKING_NONE && part.size == size)
            memcpy(to.at, from->at, size);
        else if (!ob_codec_unpack(codec, part.packing, from->at, part.size, to.at, size))
            return false;
        from->at += part.size;
    }
    return true;
}

ob_status ob_diff_unpack(const void *packed, size_t size, ob_buffer *diff)
{
    cursor from = cursor_over(packed, size);
    ob_packed_diff_head head;
    if (!take(&from, &head, sizeof head) || head.frame_size < sizeof(ob_diff_header) ||
        (size_t)head.frame_size + head.words_size > OB_DIFF_MAX_BYTES)
        return OB_INVALID;
    size_t whole = head.frame_size + head.words_size;
    uint8_t *apart = malloc(whole);
    ob_codec *codec = apart != NULL && ob_buffer_extend(diff, whole) != NULL ? ob_codec_borrow() : NULL;
    ob_status status = OB_NO_MEMORY;
    if (codec != NULL) {
        cursor frame = cursor_over(apart, head.frame_size), words = cursor_over(frame.end, head.words_size);
        cursor to = cursor_over(diff->bytes, whole);
        bool is_whole = unpack_pieces(codec, &from, frame) && unpack_pieces(codec, &from, words) &&
                        left_in(&from) == 0 && transcribe(&frame, &to, &words, &to);
        status = is_whole ? OB_OK : OB_INVALID;
        ob_codec_return(codec);
    }
    free(apart);
    return status;
}
