/* Makes many stores appear to this process's other threads all at once. The pages are moved to other addresses, where
 * the stores go, and a thread that touches one meanwhile sleeps until they are back. They stay the same physical pages,
 * so what Linux has pinned them for goes on working. It needs userfaultfd and Linux 5.7.
 *
 * One thread uses a curtain at a time: `cover`, `draw`, `behind` for each store, `lift`. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct ob_curtain ob_curtain;

/* Null if the kernel refuses. */
ob_curtain *ob_curtain_open(void);
void ob_curtain_close(ob_curtain *curtain);

/* Without the right to handle the kernel's own faults, a system call on a hidden page fails with EFAULT. */
bool ob_curtain_holds_system_calls(const ob_curtain *curtain);

/* Adds whole pages of private, anonymous memory that the calling thread does not otherwise touch. If `faults` is not
 * negative, they belong to that userfaultfd, and none is absent. */
void ob_curtain_cover(ob_curtain *curtain, uintptr_t start, uintptr_t end, int faults);

/* Hides them. Any that the kernel will not move stay where they are. */
void ob_curtain_draw(ob_curtain *curtain);

/* Where the byte at `address` is now. */
uintptr_t ob_curtain_behind(ob_curtain *curtain, uintptr_t address);

/* False if some could not be put back, which only the limit on the number of mappings causes. */
bool ob_curtain_lift(ob_curtain *curtain);
