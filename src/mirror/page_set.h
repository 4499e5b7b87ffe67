/* A set of page numbers that is quick to walk when it is nearly empty. It takes memory only where it has had members.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ob_page_set {
    size_t pages;      /* members are less than this */
    uint64_t *words;   /* a bit a page */
    uint64_t *summary; /* a bit a word: it is not zero */
} ob_page_set;

/* Empty at first. False when memory runs out. */
bool ob_page_set_init(ob_page_set *set, size_t pages);
void ob_page_set_destroy(ob_page_set *set);

void ob_page_set_assign(ob_page_set *set, size_t first, size_t end, bool are_members);

static inline bool ob_page_set_has(const ob_page_set *set, size_t page)
{
    return set->words[page / 64] >> (page % 64) & 1;
}

/* The first member at or after `page`, or `set->pages`. */
size_t ob_page_set_next(const ob_page_set *set, size_t page);
