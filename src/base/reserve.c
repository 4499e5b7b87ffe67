#include "base/reserve.h"

#include <errno.h>
#include <sys/auxv.h>
#include <sys/mman.h>

bool ob_reserve_addresses(uint64_t address, size_t size, int placement)
{
    void *wanted = (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
    void *got = mmap(wanted, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | placement, -1, 0);
    if (got != wanted && got != MAP_FAILED) { /* an old kernel takes MAP_FIXED_NOREPLACE as a hint */
        munmap(got, size);
        errno = EEXIST;
    }
    return got == wanted;
}

uint64_t ob_address_space_end(void)
{
    return UINT64_C(1) << (64 - __builtin_clzl(getauxval(AT_RANDOM))); /* it points into the first stack, at the top */
}
