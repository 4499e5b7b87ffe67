/* Which mirrors are paged, so that the client has only the pages that the program touches (mirror/pager.h). The caller
 * holds the client's lock. */
#pragma once

#include "client/model/ranges.h"
#include "mirror/pager.h"

/* Whether a range of this kind and size should be, and can be. It may pause. */
bool ob_paging_suits(ob_thread *thread, ob_range_kind kind, size_t size);

/* The same for one that exists. */
bool ob_paging_suits_range(ob_thread *thread, const ob_range *range);

/* Pages those that had to wait for the device to be idle, if it is. It may pause. */
void ob_paging_catch_up(ob_thread *thread);

/* Null unless these addresses may be paged. */
ob_pager *ob_paging_pager_for(const ob_thread *thread, uint64_t address, size_t size);

/* Makes all of each range that the addresses touch resident for good. It pauses if they may be paged. */
void ob_paging_end(const ob_thread *thread, uint64_t address, size_t size);

/* The program is likely to read there soon. */
void ob_paging_expect(const ob_thread *thread, uint64_t address, size_t size);
