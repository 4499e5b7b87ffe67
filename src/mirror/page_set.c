#include "mirror/page_set.h"

#include <stdlib.h>

#include "base/compiler.h"

static size_t words_for(size_t bits)
{
    return bits / 64 + 1;
}

bool ob_page_set_init(ob_page_set *set, size_t pages)
{
    size_t count = words_for(pages);
    uint64_t *words = calloc(count + words_for(count), sizeof *words);
    if (words != NULL)
        *set = (ob_page_set){pages, words, words + count};
    return words != NULL;
}

void ob_page_set_destroy(ob_page_set *set)
{
    free(set->words);
}

static void assign_bits(uint64_t *word, uint64_t bits, bool value)
{
    *word = value ? *word | bits : *word & ~bits;
}

void ob_page_set_assign(ob_page_set *set, size_t first, size_t end, bool are_members)
{
    for (size_t count; first < end; first += count) {
        size_t word = first / 64;
        count = ob_min(end - first, 64 - first % 64);
        assign_bits(&set->words[word], UINT64_MAX >> (64 - count) << (first % 64), are_members);
        assign_bits(&set->summary[word / 64], UINT64_C(1) << (word % 64), set->words[word] != 0);
    }
}

size_t ob_page_set_next(const ob_page_set *set, size_t page)
{
    if (page >= set->pages)
        return set->pages;
    uint64_t rest = set->words[page / 64] >> (page % 64);
    if (rest != 0)
        return page + (size_t)__builtin_ctzll(rest);
    for (size_t word = page / 64 + 1; word < words_for(set->pages); word = word / 64 * 64 + 64) {
        rest = set->summary[word / 64] >> (word % 64);
        if (rest != 0) {
            word += (size_t)__builtin_ctzll(rest);
            return word * 64 + (size_t)__builtin_ctzll(set->words[word]);
        }
    }
    return set->pages;
}
