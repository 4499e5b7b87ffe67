/* Effects on the CPU: for the model, and for the steps that the host takes. */
#include <string.h>

#include "kernels/pattern.h"
#include "program.h"

uint64_t digest_add(uint64_t digest, uint64_t value)
{
    digest = (digest ^ value) * 0x9e3779b97f4a7c15U + 1;
    return digest ^ (digest >> 29);
}

static uint64_t hash(const uint8_t *bytes, size_t size)
{
    uint64_t digest = size, word;
    for (; size >= sizeof word; bytes += sizeof word, size -= sizeof word) {
        memcpy(&word, bytes, sizeof word);
        digest = digest_add(digest, word);
    }
    while (size-- > 0)
        digest = digest_add(digest, *bytes++);
    return digest;
}

static void *locate(place at, uint8_t *const memory[MAX_BUFFERS])
{
    return memory[at.buffer] + at.offset;
}

uint64_t effect_apply(const effect *applied, uint8_t *const memory[MAX_BUFFERS])
{
    uint32_t *to = applied->kind != COPY && applied->to.buffer != NONE ? locate(applied->to, memory) : NULL;
    size_t words = applied->size / sizeof *to;
    uint32_t value = applied->value;
    if (applied->kind == HASH)
        return hash(locate(applied->from, memory), applied->size);
    if (applied->kind == COPY)
        memcpy(locate(applied->to, memory), locate(applied->from, memory), applied->size);
    if (to == NULL)
        return 0;
    if (applied->kind == FILL)
        host_fill(to, words, value);
    for (size_t i = 0; applied->kind == FILL_COMPRESSIBLY && i < words; i++)
        to[i] = (pattern(value, i) & (value % 3 == 0 ? 0x0107001f : 0x0103001f)) *
                (value % 2 == 0 ? 1 : 0x9e3779b1); /* for byte planes, or for a palette of 256 or 512 */
    for (size_t i = 0; applied->kind == SET && i < words; i++)
        to[i] = value;
    const uint32_t *from = applied->kind == ADD ? locate(applied->from, memory) : NULL;
    for (size_t i = 0; from != NULL && i < words; i++)
        to[i] = from[i] + value;
    return 0;
}
