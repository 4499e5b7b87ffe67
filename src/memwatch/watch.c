#include "memwatch/watch.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/compiler.h"
#include "memwatch/faults.h"
#include "memwatch/mappings.h"

/* Linux 6.7's interface (Documentation/admin-guide/mm/pagemap.rst), under our own names: older headers lack it. */
enum {
    FEATURE_UNPOPULATED = 1 << 13,
    FEATURE_ASYNC = 1 << 15,
    SCAN_PROTECT_AGAIN = 1 << 0,
    SCAN_REQUIRE_WATCHED = 1 << 1,
    CATEGORY_WRITTEN = 1 << 1,
};

typedef struct scan_region {
    uint64_t start, end, categories;
} scan_region;

typedef struct scan_request {
    uint64_t size, flags, start, end, walk_end, regions, region_capacity, max_pages;
    uint64_t inverted, required, any_of, returned;
} scan_request;

#define SCAN_IOCTL _IOWR('f', 16, scan_request)

struct ob_watch {
    int faults;
    int pagemap;
};

size_t ob_page_size(void)
{
    return (size_t)getpagesize();
}

bool ob_pages_mapped(uintptr_t start, uintptr_t end)
{
    start &= ~(ob_page_size() - 1);
    return msync((void *)start, end - start, MS_ASYNC) == 0 || errno != ENOMEM;
}

bool ob_watch_add(ob_watch *watch, uintptr_t start, uintptr_t end)
{
    ob_mappings mappings;
    return ob_mappings_find(start, end, &mappings) && mappings.unshared && ob_faults_claim(watch->faults, start, end);
}

void ob_watch_remove(ob_watch *watch, uintptr_t start, uintptr_t end)
{
    /* If the memory has gone, its successor may be another descriptor's, which many kernels would let us unregister. */
    struct uffdio_range range = {start, end - start};
    if (ob_faults_claim(watch->faults, start, end))
        ioctl(watch->faults, UFFDIO_UNREGISTER, &range);
}

bool ob_watch_scan(ob_watch *watch, uintptr_t start, uintptr_t end, ob_watch_report *report, void *context)
{
    scan_region regions[256] = {{0}};
    while (start < end) {
        scan_request request = {
            .size = sizeof request,
            .flags = SCAN_PROTECT_AGAIN | SCAN_REQUIRE_WATCHED,
            .start = start,
            .end = end,
            .regions = (uintptr_t)regions,
            .region_capacity = OB_COUNT(regions),
            .required = CATEGORY_WRITTEN,
            .returned = CATEGORY_WRITTEN,
        };
        int count = ioctl(watch->pagemap, SCAN_IOCTL, &request);
        if (count < 0 || request.walk_end <= start)
            return false;
        for (int i = 0; i < count; i++)
            report(context, regions[i].start, regions[i].end);
        start = request.walk_end;
    }
    return true;
}

static void add_length(void *total, uintptr_t start, uintptr_t end)
{
    *(size_t *)total += end - start;
}

/* A sandbox may accept the calls and do nothing, so the trial wants exactly the page that it wrote. */
static bool passes_trial(ob_watch *watch)
{
    size_t page = ob_page_size(), at_first = 0, after_write = 0;
    char *memory = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return false;
    uintptr_t start = (uintptr_t)memory, end = start + 2 * page;
    bool works = ob_watch_add(watch, start, end) && ob_watch_scan(watch, start, end, add_length, &at_first);
    if (works) {
        *(volatile char *)memory = 1;
        works = ob_watch_scan(watch, start, end, add_length, &after_write);
    }
    munmap(memory, 2 * page);
    return works && at_first == 2 * page && after_write == page;
}

ob_watch *ob_watch_open(void)
{
    ob_watch *watch = malloc(sizeof *watch);
    if (watch == NULL)
        return NULL;
    watch->faults = ob_faults_open(FEATURE_ASYNC | FEATURE_UNPOPULATED);
    watch->pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (watch->faults >= 0 && watch->pagemap >= 0 && passes_trial(watch))
        return watch;
    ob_watch_close(watch);
    return NULL;
}

void ob_watch_close(ob_watch *watch)
{
    if (watch == NULL)
        return;
    if (watch->faults >= 0)
        close(watch->faults);
    if (watch->pagemap >= 0)
        close(watch->pagemap);
    free(watch);
}
