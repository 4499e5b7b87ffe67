/* How arguments and results are laid out: little-endian values and counted blocks, each padded to 8 bytes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/compiler.h"

enum { OB_WORD = 8 };

/* The length of a block that stands for a null pointer. */
#define OB_WIRE_NULL UINT64_MAX

/* Beyond every limit, yet small enough that a call's sizes add up without overflow. */
#define OB_WIRE_TOO_LARGE ((size_t)1 << 48)

static inline size_t ob_array_size(uint64_t count, size_t element_size)
{
    return count >= OB_WIRE_TOO_LARGE / element_size ? OB_WIRE_TOO_LARGE : count * element_size;
}

static inline size_t ob_string_size(const char *text)
{
    return text != NULL ? strlen(text) + 1 : 0;
}

static inline size_t ob_value_wire_size(size_t size)
{
    return ob_align_up(size, OB_WORD);
}

static inline size_t ob_block_wire_size(const void *bytes, size_t size)
{
    return OB_WORD + (bytes != NULL ? ob_value_wire_size(size) : 0);
}

/* Writers trust that the caller reserved the sum of the wire sizes. */
static inline void ob_put_value(uint8_t **at, const void *value, size_t size)
{
    size_t padded = ob_value_wire_size(size);
    if (padded != size)
        memset(*at + padded - OB_WORD, 0, OB_WORD);
    memcpy(*at, value, size);
    *at += padded;
}

static inline void ob_put_word(uint8_t **at, uint64_t word)
{
    ob_put_value(at, &word, sizeof word);
}

static inline void ob_put_block(uint8_t **at, const void *bytes, size_t size)
{
    ob_put_word(at, bytes != NULL ? size : OB_WIRE_NULL);
    if (bytes != NULL)
        ob_put_value(at, bytes, size);
}

/* Reads a peer's bytes, which start 8-byte aligned. Once anything is out of bounds, `failed` stays set and every read
 * gives zeroes or null, so that a decoder checks once, at its end. */
typedef struct ob_reader {
    uint8_t *at, *end;
    bool failed;
} ob_reader;

static inline ob_reader ob_reader_over(void *bytes, size_t size)
{
    return (ob_reader){bytes, size > 0 ? (uint8_t *)bytes + size : bytes, false};
}

static inline bool ob_reader_finished(const ob_reader *reader)
{
    return !reader->failed && reader->at == reader->end;
}

static inline void *ob_get_bytes(ob_reader *reader, size_t size)
{
    size_t left = (size_t)(reader->end - reader->at);
    if (ob_unlikely(reader->failed || size > left || ob_value_wire_size(size) > left)) {
        reader->failed = true;
        return NULL;
    }
    uint8_t *bytes = reader->at;
    reader->at += ob_value_wire_size(size);
    return bytes;
}

static inline void ob_get_value(ob_reader *reader, void *value, size_t size)
{
    const void *bytes = ob_get_bytes(reader, size);
    if (ob_likely(bytes != NULL))
        memcpy(value, bytes, size);
    else
        memset(value, 0, size);
}

static inline uint64_t ob_get_word(ob_reader *reader)
{
    uint64_t word;
    ob_get_value(reader, &word, sizeof word);
    return word;
}

/* Null for a null block. */
static inline void *ob_get_block(ob_reader *reader, size_t *size)
{
    uint64_t length = ob_get_word(reader);
    void *bytes = length == OB_WIRE_NULL ? NULL : ob_get_bytes(reader, length);
    *size = bytes != NULL ? length : 0;
    return bytes;
}

/* Fails the reader, and gives null, unless a block that was read is null or has just the size that it should. */
static inline void *ob_expect_size(ob_reader *reader, void *bytes, size_t size, size_t expected)
{
    if (ob_unlikely(bytes != NULL && size != expected))
        reader->failed = true;
    return reader->failed ? NULL : bytes;
}

/* A block that is null or has just this size. */
static inline void *ob_get_block_of(ob_reader *reader, size_t expected)
{
    size_t size;
    void *bytes = ob_get_block(reader, &size);
    return ob_expect_size(reader, bytes, size, expected);
}

static inline char *ob_get_string(ob_reader *reader)
{
    size_t size;
    char *text = ob_get_block(reader, &size);
    if (text != NULL && (size == 0 || text[size - 1] != '\0'))
        reader->failed = true;
    return reader->failed ? NULL : text;
}

/* Copies a block into the caller's `capacity` bytes at `to`, which is null if and only if the block is. */
static inline void ob_get_block_into(ob_reader *reader, void *to, size_t capacity)
{
    size_t size;
    const void *bytes = ob_get_block(reader, &size);
    if ((bytes == NULL) != (to == NULL) || size > capacity)
        reader->failed = true;
    else if (to != NULL)
        memcpy(to, bytes, size);
}
