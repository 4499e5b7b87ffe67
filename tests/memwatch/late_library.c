/* Loaded after the hooks are in place. */
#include <sys/mman.h>

#include "base/compiler.h"

static int (*volatile unmap_pointer)(void *, size_t) = munmap;

OB_EXPORT int unmap_by_pointer(void *address, size_t size)
{
    return unmap_pointer(address, size);
}

OB_EXPORT int discard(void *address, size_t size)
{
    return madvise(address, size, MADV_DONTNEED);
}
