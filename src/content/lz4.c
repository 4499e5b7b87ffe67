#include "content/lz4.h"

#include <string.h>

#include "base/compiler.h"

enum { LONG_RUN = 15, SHORTEST_MATCH = 4 };

/* A length that fills its four bits goes on in bytes, up to one that is not full. SIZE_MAX if those run out. */
static size_t take_length(const uint8_t **at, const uint8_t *end, size_t length)
{
    for (bool goes_on = length == LONG_RUN; goes_on; length += *(*at)++) {
        if (*at == end)
            return SIZE_MAX;
        goes_on = **at == UINT8_MAX;
    }
    return length;
}

bool ob_lz4_unpack(const uint8_t *packed, size_t packed_size, uint8_t *to, size_t size)
{
    size_t done = 0;
    for (const uint8_t *at = packed, *end = packed + packed_size; at < end;) {
        uint8_t lengths = *at++;
        size_t literals = take_length(&at, end, lengths >> 4);
        if (literals > (size_t)(end - at) || literals > size - done)
            return false;
        memcpy(to + done, at, literals);
        done += literals;
        at += literals;
        if (end - at < 2)
            return at == end && done == size;
        size_t distance = at[0] | (size_t)at[1] << 8;
        at += 2;
        size_t match = take_length(&at, end, lengths & LONG_RUN);
        if (distance == 0 || distance > done || match == SIZE_MAX || (match += SHORTEST_MATCH) > size - done)
            return false;
        /* A match that overlaps its source repeats it, so each copy may be twice as long as the one before. */
        for (size_t from = done - distance, run; match > 0; match -= run, done += run)
            memcpy(to + done, to + from, run = ob_min(match, done - from));
    }
    return false;
}
