#include "server/placement/stoppers.h"

#include <sys/mman.h>

#include "base/buffer.h"
#include "base/reserve.h"
#include "memwatch/mappings.h"
#include "server/core/outbox.h"

typedef struct stopper {
    void *start;
    size_t size;
} stopper;

static ob_buffer stoppers;

void ob_stoppers_add(size_t least)
{
    size_t size = least;
    while (size < ob_address_space_end() / 4)
        size *= 2;
    for (; size >= least; size /= 2)
        for (void *got;
             (got = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) != MAP_FAILED;) {
            stopper *added = (stopper *)ob_buffer_extend(&stoppers, sizeof *added);
            if (added == NULL)
                ob_outbox_give_up("the server is out of memory");
            *added = (stopper){got, size};
        }
}

void ob_stoppers_remove(void)
{
    const stopper *each = (const stopper *)stoppers.bytes;
    for (size_t i = 0; i < stoppers.size / sizeof *each; i++)
        munmap(each[i].start, each[i].size);
    ob_buffer_free(&stoppers);
}
