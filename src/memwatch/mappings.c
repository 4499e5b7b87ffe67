#include "memwatch/mappings.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

bool ob_mappings_find(uintptr_t start, uintptr_t end, ob_mappings *found)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (maps == NULL)
        return false;
    ob_mappings all = {start, start, true, true, true, true};
    char *line = NULL;
    size_t capacity = 0;
    while (all.end < end && getline(&line, &capacity, maps) > 0) {
        char *rest; /* A line begins "low-high rwxp offset device inode". */
        uintptr_t low = strtoull(line, &rest, 16);
        uintptr_t high = strtoull(rest + 1, &rest, 16);
        if (high <= all.end)
            continue;
        if (low > all.end)
            break;
        all.start = low < all.start ? low : all.start;
        all.end = high;
        all.readable &= rest[1] == 'r';
        all.writable &= rest[2] == 'w';
        all.unshared &= rest[4] == 'p';
        const char *device = strchr(rest + 6, ' ');
        all.anonymous &= device != NULL && strncmp(device, " 00:00 0 ", 9) == 0;
    }
    free(line);
    fclose(maps);
    if (all.end < end)
        return false;
    *found = all;
    return true;
}

bool ob_pages_mapped(uintptr_t start, uintptr_t end)
{
    start &= ~(ob_page_size() - 1);
    return msync((void *)start, end - start, MS_ASYNC) == 0 || errno != ENOMEM;
}

size_t ob_page_size(void)
{
    return (size_t)getpagesize();
}
