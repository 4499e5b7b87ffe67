#include "server/core/window.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/reserve.h"
#include "server/core/driver.h"

enum { MAX_PLUGS = 512, LARGE_HEAP = 256 << 20 };

/* Left for the main thread's stack to grow into. The kernel places no mapping this close to it. */
#define STACK_ROOM (UINT64_C(64) << 20)

typedef struct span {
    uint64_t start, end;
} span;

typedef struct plug_list {
    span each[MAX_PLUGS];
    _Atomic size_t count;
} plug_list;

/* The driver keeps its own structures below 1 TiB, and outgrows its zone with some dozens of contexts or a large device
 * heap. It may then have these addresses, where no known runtime puts memory: Go's begins at their end. */
static const span overflow_zone = {UINT64_C(512) << 30, UINT64_C(768) << 30};

static plug_list plugs, overflow_plugs;
static span worker_zone;

/* False if `ulimit -v` is in the way. A gap that has just been filled stays as it is: the client refuses any allocation
 * that then lands on memory of its own. */
static bool plug(plug_list *list, uint64_t start, uint64_t end)
{
    if (start >= end || list->count == MAX_PLUGS)
        return true;
    if (!ob_reserve_addresses(start, end - start, MAP_FIXED_NOREPLACE))
        return errno != ENOMEM || start >= worker_zone.start;
    list->each[list->count] = (span){start, end};
    list->count++;
    return true;
}

static ob_status plug_gaps(plug_list *list, span within, ob_error *error)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (maps == NULL)
        return ob_error_set(error, OB_SYSTEM, "cannot read /proc/self/maps (%s); mount /proc", strerror(errno));
    span gaps[MAX_PLUGS];
    size_t count = 0;
    char line[4096 + 256];
    uint64_t lowest = within.start;
    for (bool at_stack = false; !at_stack && count < MAX_PLUGS && fgets(line, sizeof line, maps) != NULL;) {
        char *dash;
        uint64_t start = strtoull(line, &dash, 16);
        at_stack = strstr(line, "[stack]") != NULL;
        if (start > lowest)
            gaps[count++] = (span){lowest, ob_min(at_stack ? start - STACK_ROOM : start, within.end)};
        lowest = ob_max(lowest, strtoull(dash + 1, NULL, 16));
    }
    fclose(maps);
    for (const span *gap = gaps; gap < gaps + count; gap++)
        if (!plug(list, gap->start, ob_min(gap->end, worker_zone.start)) ||
            !plug(list, ob_max(gap->start, worker_zone.end), gap->end))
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
    ob_status status = plug_gaps(&overflow_plugs, overflow_zone, error);
    return status == OB_OK ? plug_gaps(&plugs, (span){OB_DRIVER_ZONE_END, UINT64_MAX}, error) : status;
}

void ob_window_close_driver_zone(void)
{
    plug_gaps(&plugs, (span){OB_DRIVER_ZONE_START / 2, UINT64_MAX}, &(ob_error){0});
}

/* ---- The overflow zone is closed until there is a need, because the driver would put pools there too. ---- */

static pthread_mutex_t overflow_lock = PTHREAD_MUTEX_INITIALIZER;
static bool stays_open;

static void open_overflow_zone(void)
{
    pthread_mutex_lock(&overflow_lock);
    for (; overflow_plugs.count > 0; overflow_plugs.count--) {
        span last = overflow_plugs.each[overflow_plugs.count - 1];
        munmap(ob_pointer_to(last.start), last.end - last.start);
    }
}

static void close_overflow_zone(void)
{
    if (!stays_open)
        plug_gaps(&overflow_plugs, overflow_zone, &(ob_error){0});
    pthread_mutex_unlock(&overflow_lock);
}

typedef struct attempts {
    bool is_second;
} attempts;

static bool begin_attempt(const attempts *state, ob_op op)
{
    (void)op;
    if (state->is_second)
        open_overflow_zone();
    return true;
}

static bool tries_again(attempts *state, CUresult result)
{
    if (state->is_second) {
        close_overflow_zone();
        return false;
    }
    state->is_second = result == CUDA_ERROR_OUT_OF_MEMORY || result == CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
    return state->is_second;
}

#include "generated/overflow_wrappers.h"

/* The heap is made by whichever call first needs it. */
static CUresult set_limit(CUlimit limit, size_t value)
{
    if ((limit == CU_LIMIT_MALLOC_HEAP_SIZE || limit == CU_LIMIT_PRINTF_FIFO_SIZE) && value >= LARGE_HEAP) {
        open_overflow_zone();
        stays_open = true;
        close_overflow_zone();
    }
    return wrapped_cuCtxSetLimit(limit, value);
}

void ob_window_allow_overflow(void)
{
    install_wrappers();
    ob_driver.cuCtxSetLimit = set_limit;
}

bool ob_window_is_plugged(uint64_t address, size_t size)
{
    for (const span *each = plugs.each; each < plugs.each + plugs.count; each++)
        if (address >= each->start && address < each->end)
            return size <= each->end - address;
    return false;
}

bool ob_window_plug(uint64_t address, size_t size)
{
    return ob_reserve_addresses(address, size, MAP_FIXED);
}
