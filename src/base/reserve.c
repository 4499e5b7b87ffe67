#include "base/reserve.h"

#include <sys/mman.h>

bool ob_reserve_addresses(uint64_t address, size_t size, int placement)
{
    void *wanted = (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
    void *got = mmap(wanted, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | placement, -1, 0);
    if (got != wanted && got != MAP_FAILED) /* an old kernel takes MAP_FIXED_NOREPLACE as a hint */
        munmap(got, size);
    return got == wanted;
}
