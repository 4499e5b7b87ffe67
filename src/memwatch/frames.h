/* Which physical pages lie behind a range. Nothing else shows that a guard (Linux 6.13) came and went: the kernel sends
 * no event, and the mapping stays as it was. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

bool ob_guards_exist(void);

/* A descriptor for the calls below, or -1 if this process is not shown frames, which takes CAP_SYS_ADMIN. */
int ob_frames_open(void);

/* One number a page, for `free`. Null if a page is absent, or without memory. */
uint64_t *ob_frames_list(int pagemap, uintptr_t start, uintptr_t end);

bool ob_frames_match(int pagemap, uintptr_t start, uintptr_t end, const uint64_t *frames);
