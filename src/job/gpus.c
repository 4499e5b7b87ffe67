#include "job/gpus.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { KIND_LENGTH = sizeof "GPU-" - 1 };

unsigned ob_gpus_before(const ob_gpu_counts *counts, size_t server)
{
    unsigned total = 0;
    for (size_t i = 0; i < server; i++)
        total += counts->of[i];
    return total;
}

ob_gpu_place ob_gpus_place(const ob_gpu_counts *counts, size_t servers, unsigned joined_index)
{
    ob_gpu_place place = {0, joined_index};
    while (place.server + 1 < servers && place.index >= counts->of[place.server])
        place.index -= counts->of[place.server++];
    return place;
}

ob_gpu_name ob_gpu_name_of(const char uuid[16], bool is_mig)
{
    ob_gpu_name name;
    char *end = stpcpy(name.text, is_mig ? "MIG-" : "GPU-");
    for (size_t i = 0; i < 16; i++)
        end += snprintf(end, sizeof "-00", i >= 4 && i <= 10 && i % 2 == 0 ? "-%02x" : "%02x", (uint8_t)uuid[i]);
    return name;
}

int ob_gpus_find(const ob_gpu_name *names, size_t count, const char *entry)
{
    char *end;
    long index = strtol(entry, &end, 10);
    if (end != entry)
        return index >= 0 && (size_t)index < count ? (int)index : -1;
    size_t length = strcspn(entry, ",");
    if (length <= KIND_LENGTH ||
        (strncasecmp(entry, "GPU-", KIND_LENGTH) != 0 && strncasecmp(entry, "MIG-", KIND_LENGTH) != 0))
        return -1;
    int found = -1;
    for (size_t i = 0; i < count; i++) {
        if (strncasecmp(names[i].text + KIND_LENGTH, entry + KIND_LENGTH, length - KIND_LENGTH) != 0)
            continue;
        if (found < 0)
            found = (int)i;
        else if (strcmp(names[i].text, names[found].text) != 0)
            return -1;
    }
    return found;
}

size_t ob_gpus_select(const ob_gpu_name *names, size_t count, const char *visible, int *selected, size_t room)
{
    size_t used = 0;
    for (int index; used < room && (index = ob_gpus_find(names, count, visible)) >= 0;) {
        selected[used++] = index;
        visible += strcspn(visible, ",");
        visible += *visible == ',';
    }
    return used;
}
