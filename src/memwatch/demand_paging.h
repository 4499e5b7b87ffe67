/* Private, anonymous memory whose pages come and go: a thread that touches an absent one sleeps until another thread
 * has filled it. It needs userfaultfd and Linux 5.7. All addresses and sizes are of whole pages. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define OB_PAGING_SCRATCH_BYTES ((size_t)32 << 20)

typedef struct ob_paging {
    int faults;
    bool holds_system_calls; /* else one that touches an absent page fails with EFAULT */
    bool sees_pins;          /* from Linux 6.8 on: it can tell that a device may be using a page */
    uint8_t *scratch;
} ob_paging;

/* False if the kernel refuses. */
bool ob_paging_open(ob_paging *paging);
void ob_paging_close(const ob_paging *paging);

/* Pages that were never touched are absent from now on. False if another userfaultfd has the memory. */
bool ob_paging_register(const ob_paging *paging, uintptr_t start, size_t size);
void ob_paging_unregister(const ob_paging *paging, uintptr_t start, size_t size);

/* Tells, for `count` pages, which ones have ever been touched. Where the kernel will not say, all have. */
void ob_paging_find_touched(uintptr_t start, size_t count, bool *touched);

/* Waits for a touch of an absent page, for up to `milliseconds` (negative: no limit). */
bool ob_paging_await_fault(const ob_paging *paging, int milliseconds, uintptr_t *page, int *thread_id);

/* Gives absent pages these bytes, or zeros for null, and wakes their threads. False when memory runs out. */
bool ob_paging_fill(const ob_paging *paging, uintptr_t start, const void *bytes, size_t size);

/* Memory of huge pages, for the next. Null if there is none, or they could not be moved. */
uint8_t *ob_paging_map_movable(const ob_paging *paging, size_t size);

/* As `ob_paging_fill`, with no copy: the pages at `from` become these. Returns the size of what it could move. */
size_t ob_paging_move_in(const ob_paging *paging, uintptr_t start, const void *from, size_t size);

/* Has the sleeping threads touch their pages again. */
void ob_paging_wake(const ob_paging *paging, uintptr_t start, size_t size);

/* Moves pages to the start of `scratch`, which is empty and holds them all, and so makes them absent. Stops at one that
 * must stay, as when Linux has pinned it for io_uring, O_DIRECT or RDMA. Returns the size of what it moved. */
size_t ob_paging_take(const ob_paging *paging, uintptr_t start, size_t size);
void ob_paging_empty_scratch(const ob_paging *paging, size_t size);
