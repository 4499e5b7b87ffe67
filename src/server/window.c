#include "server/window.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/reserve.h"

enum { MAX_PLUGS = 512 };

/* Left for the main thread's stack to grow into. The kernel places no mapping this close to it. */
#define STACK_ROOM (UINT64_C(64) << 20)

typedef struct span {
    uint64_t start, end;
} span;

static span plugs[MAX_PLUGS];
static _Atomic size_t plug_count;
static span worker_zone;

/* False if `ulimit -v` is in the way. A gap that has just been filled stays as it is: the client refuses any allocation
 * that then lands on memory of its own. */
static bool plug(uint64_t start, uint64_t end)
{
    if (start >= end || plug_count == MAX_PLUGS)
        return true;
    if (!ob_reserve_addresses(start, end - start, MAP_FIXED_NOREPLACE))
        return errno != ENOMEM || start >= worker_zone.start;
    plugs[plug_count] = (span){start, end};
    plug_count++;
    return true;
}

static ob_status plug_gaps_from(uint64_t lowest, ob_error *error)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (maps == NULL)
        return ob_error_set(error, OB_SYSTEM, "cannot read /proc/self/maps (%s); mount /proc", strerror(errno));
    span gaps[MAX_PLUGS];
    size_t count = 0;
    char line[4096 + 256];
    for (bool at_stack = false; !at_stack && count < MAX_PLUGS && fgets(line, sizeof line, maps) != NULL;) {
        char *dash;
        uint64_t start = strtoull(line, &dash, 16);
        at_stack = strstr(line, "[stack]") != NULL;
        if (start > lowest)
            gaps[count++] = (span){lowest, at_stack ? start - STACK_ROOM : start};
        lowest = ob_max(lowest, strtoull(dash + 1, NULL, 16));
    }
    fclose(maps);
    for (const span *gap = gaps; gap < gaps + count; gap++)
        if (!plug(gap->start, ob_min(gap->end, worker_zone.start)) ||
            !plug(ob_max(gap->start, worker_zone.end), gap->end))
            return ob_error_set(error, OB_NO_MEMORY,
                                "the server's address space is limited; start it with `ulimit -v unlimited`");
    return OB_OK;
}

ob_status ob_window_confine(ob_window window, ob_error *error)
{
    worker_zone = (span){ob_window_worker_zone(window), ob_window_end(window)};
    if (worker_zone.end > ob_address_space_end())
        return ob_error_set(error, OB_NO_MEMORY, "the server's kernel has %d address bits, and Outboard needs 47 there",
                            __builtin_ctzll(ob_address_space_end()));
    struct rlimit limit; /* the plugs count against it, though they take no memory */
    if (getrlimit(RLIMIT_AS, &limit) == 0)
        setrlimit(RLIMIT_AS, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    return plug_gaps_from(OB_DRIVER_ZONE_END, error);
}

void ob_window_close_driver_zone(void)
{
    plug_gaps_from(OB_DRIVER_ZONE_START / 2, &(ob_error){0});
}

bool ob_window_is_plugged(uint64_t address, size_t size)
{
    for (size_t i = 0; i < plug_count; i++)
        if (address >= plugs[i].start && address < plugs[i].end)
            return size <= plugs[i].end - address;
    return false;
}

bool ob_window_plug(uint64_t address, size_t size)
{
    return ob_reserve_addresses(address, size, MAP_FIXED);
}
