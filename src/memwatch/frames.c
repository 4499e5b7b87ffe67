#include "memwatch/frames.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/compiler.h"
#include "memwatch/mappings.h"

enum { ADVICE_GUARD_REMOVE = 103 }; /* Older headers lack it. */

/* Of an entry (Documentation/admin-guide/mm/pagemap.rst). */
#define PRESENT (UINT64_C(1) << 63)
#define FRAME_NUMBER ((UINT64_C(1) << 55) - 1)

bool ob_guards_exist(void)
{
    return madvise(NULL, 0, ADVICE_GUARD_REMOVE) == 0;
}

/* False unless each page is present and its frame is shown. */
static bool read_frames(int pagemap, uintptr_t start, size_t count, uint64_t *frames)
{
    size_t size = count * sizeof *frames;
    if (pread(pagemap, frames, size, (off_t)(start / ob_page_size() * sizeof *frames)) != (ssize_t)size)
        return false;
    for (size_t i = 0; i < count; i++) {
        frames[i] = frames[i] & PRESENT ? frames[i] & FRAME_NUMBER : 0;
        if (frames[i] == 0)
            return false;
    }
    return true;
}

int ob_frames_open(void)
{
    int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    uint64_t of_the_stack = 0;
    if (pagemap < 0 || read_frames(pagemap, (uintptr_t)&of_the_stack, 1, &of_the_stack))
        return pagemap;
    close(pagemap);
    return -1;
}

uint64_t *ob_frames_list(int pagemap, uintptr_t start, uintptr_t end)
{
    size_t count = (end - start) / ob_page_size();
    uint64_t *frames = malloc(count * sizeof *frames);
    if (frames != NULL && read_frames(pagemap, start, count, frames))
        return frames;
    free(frames);
    return NULL;
}

bool ob_frames_match(int pagemap, uintptr_t start, uintptr_t end, const uint64_t *frames)
{
    uint64_t now[512];
    for (size_t count; start < end; start += count * ob_page_size(), frames += count) {
        count = ob_min((end - start) / ob_page_size(), OB_COUNT(now));
        if (!read_frames(pagemap, start, count, now) || memcmp(now, frames, count * sizeof *now) != 0)
            return false;
    }
    return true;
}
