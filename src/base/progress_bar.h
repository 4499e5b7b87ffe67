/* One line on stderr that shows how far a long transfer is. It appears only on a terminal, and only in the foreground,
 * once the transfer has taken two seconds. The caller locks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ob_progress_bar {
    const char *label; /* a few printable ASCII words; not copied */
    int64_t started, next_draw;
    bool drawn;
} ob_progress_bar;

void ob_progress_bar_start(ob_progress_bar *bar, const char *label);

/* Bytes so far, of `total`, which may grow and is zero if unknown. Costs a look at the clock when nothing is due. */
void ob_progress_bar_update(ob_progress_bar *bar, uint64_t done, uint64_t total);

/* Wipes the line, if it was drawn. */
void ob_progress_bar_finish(ob_progress_bar *bar);
