#include "mirror/diff.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/compiler.h"

/* Page faults would be most of the cost of a large list, so its diffs grow until each is one huge page. */
static ob_diff *allocate_diff(size_t size)
{
    if (size < OB_DIFF_MAX_BYTES)
        return malloc(size);
    ob_diff *diff = aligned_alloc(OB_DIFF_MAX_BYTES, size);
    if (diff != NULL)
        madvise(diff, size, MADV_HUGEPAGE);
    return diff;
}

bool ob_diff_begin(ob_diff_writer *writer)
{
    size_t allocated =
        writer->last == NULL ? OB_DIFF_FIRST_BYTES : ob_min(8 * writer->last->allocated, OB_DIFF_MAX_BYTES);
    ob_diff *diff = allocate_diff(allocated);
    if (diff == NULL)
        return false;
    *diff = (ob_diff){.size = sizeof diff->header, .allocated = allocated};
    *(writer->last != NULL ? &writer->last->next : &writer->first) = diff;
    writer->last = diff;
    writer->run = NULL;
    return true;
}

static bool continues(const ob_diff_run *run, const ob_diff_line *line)
{
    return run != NULL && run->lines < UINT16_MAX && run->range == line->range &&
           run->first_line + run->lines == line->index && run->may_signal == line->may_signal;
}

bool ob_diff_append(ob_diff_writer *writer, const ob_diff_line *line)
{
    if ((writer->last == NULL ||
         offsetof(ob_diff, bytes) + writer->last->size + OB_DIFF_LONGEST_LINE > writer->last->allocated) &&
        !ob_diff_begin(writer))
        return false;
    uint8_t *begin = (uint8_t *)writer->last + offsetof(ob_diff, bytes);
    uint64_t *at = (uint64_t *)(begin + writer->last->size);
    if (!continues(writer->run, line)) {
        writer->run = (ob_diff_run *)at;
        *writer->run = (ob_diff_run){.range = line->range, .may_signal = line->may_signal, .first_line = line->index};
        at = (uint64_t *)(writer->run + 1);
    }
    writer->run->lines++;
    *at++ = line->mask;
#pragma GCC unroll 8
    for (size_t i = 0; i < OB_LINE_WORDS; i++) {
        *at = line->value.words[i];
        at += ob_mask_of_word(line->mask, i) != 0;
    }
    writer->last->size = (size_t)((uint8_t *)at - begin);
    return true;
}

ob_diff *ob_diff_copy(const void *bytes, size_t size)
{
    size_t allocated = offsetof(ob_diff, bytes) + size;
    if (allocated + OB_DIFF_LONGEST_LINE > OB_DIFF_MAX_BYTES)
        allocated = ob_align_up(allocated, OB_DIFF_MAX_BYTES);
    ob_diff *diff = allocate_diff(allocated);
    if (diff == NULL)
        return NULL;
    *diff = (ob_diff){.size = size, .allocated = allocated};
    memcpy((uint8_t *)diff + offsetof(ob_diff, bytes), bytes, size);
    return diff;
}

void ob_diff_free_list(ob_diff *first)
{
    for (ob_diff *next; first != NULL; first = next) {
        next = first->next;
        free(first);
    }
}

static bool take(ob_diff_reader *reader, void *to, size_t size)
{
    if (ob_unlikely((size_t)(reader->end - reader->at) < size)) {
        reader->malformed = true;
        return false;
    }
    memcpy(to, reader->at, size);
    reader->at += size;
    return true;
}

bool ob_diff_open(ob_diff_reader *reader, const void *bytes, size_t size, ob_diff_header *header)
{
    *reader = (ob_diff_reader){.at = bytes, .end = (const uint8_t *)bytes + size};
    return take(reader, header, sizeof *header);
}

bool ob_diff_next(ob_diff_reader *reader, ob_diff_line *line)
{
    while (reader->run.lines == 0)
        if (reader->at == reader->end || !take(reader, &reader->run, sizeof reader->run))
            return false;
    if (!take(reader, &line->mask, sizeof line->mask))
        return false;
    line->range = reader->run.range;
    line->may_signal = reader->run.may_signal != 0;
    line->index = reader->run.first_line++;
    reader->run.lines--;
    if (ob_mask_words(line->mask) == OB_LINE_WORDS)
        return take(reader, &line->value, sizeof line->value);
    line->value = (ob_line){{0}};
    for (size_t i = 0; i < OB_LINE_WORDS; i++)
        if (ob_mask_of_word(line->mask, i) != 0 && !take(reader, &line->value.words[i], sizeof(uint64_t)))
            return false;
    return true;
}
