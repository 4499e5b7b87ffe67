#include "client/session/window.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/log.h"
#include "base/reserve.h"
#include "base/table.h"
#include "client/process/seat.h"
#include "client/session/entry.h"
#include "client/session/session.h"
#include "memwatch/mappings.h"

enum { CLAIM_SIZE = 2 << 20 };

static bool is_reserved;
static ob_table claimed; /* in units of CLAIM_SIZE */
static _Atomic bool has_claims;

static bool is_address_space_limited(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

bool ob_window_take(ob_window window)
{
    if (ob_window_end(window) > ob_address_space_end())
        return false;
    bool has_room = ob_reserve_addresses(window.start, window.size, MAP_FIXED_NOREPLACE);
    is_reserved = !is_address_space_limited();
    if (!has_room && (is_reserved || errno != ENOMEM)) /* the kernel looks for an overlap before it counts */
        return false;
    if (has_room && !is_reserved)
        munmap(ob_pointer_to(window.start), window.size);
    ob_the_session.window = window;
    return true;
}

static bool take_between(uint64_t start, uint64_t end, uint64_t size)
{
    for (; start < end; start += size)
        if (ob_window_take((ob_window){start, size}))
            return true;
    return false;
}

ob_status ob_window_choose(ob_error *error)
{
    for (uint64_t size = OB_LARGEST_WINDOW; size >= OB_WINDOW_SIZE / 4; size /= 2)
        if (take_between(OB_FIRST_WINDOW, OB_FIRST_WINDOW + OB_LARGEST_WINDOW, size))
            return OB_OK;
    for (uint64_t size = OB_WINDOW_SIZE; size >= OB_SMALLEST_WINDOW; size /= 2)
        if (take_between(size, 4 * size, size))
            return OB_OK;
    return ob_error_set(error, OB_NO_MEMORY,
                        "this process has no %d GiB of addresses free in one piece for the GPU's memory; it has %d "
                        "address bits, and Outboard needs 39",
                        (int)(OB_SMALLEST_WINDOW >> 30), __builtin_ctzll(ob_address_space_end()));
}

static bool is_in_worker_zone(uint64_t address)
{
    return address >= ob_window_worker_zone(ob_the_session.window) && address < ob_window_end(ob_the_session.window);
}

static bool is_claimed(uint64_t unit)
{
    return ob_table_get(&claimed, unit + 1) != NULL;
}

bool ob_window_is_servers(uint64_t address)
{
    /* Another server's address must not pass for pageable memory. The worker will refuse it. */
    if (is_in_worker_zone(address) ? is_reserved : ob_seat_is_taken && ob_window_worker_at(address) >= 0)
        return true;
    bool may_be = is_in_worker_zone(address) || (address >= OB_DRIVER_ZONE_START && address < OB_DRIVER_ZONE_END);
    return is_claimed(address / CLAIM_SIZE) || (may_be && !ob_pages_mapped(address, address + 1));
}

static bool claim_units(uint64_t first, uint64_t end)
{
    if (!ob_reserve_addresses(first * CLAIM_SIZE, (end - first) * CLAIM_SIZE, MAP_FIXED_NOREPLACE))
        return false;
    has_claims = true;
    for (uint64_t unit = first; unit < end; unit++)
        if (!ob_table_put(&claimed, unit + 1, &claimed))
            return false;
    return true;
}

bool ob_window_claim(uint64_t address, size_t size)
{
    if (size == 0 || (is_reserved && is_in_worker_zone(address) && is_in_worker_zone(address + size - 1)))
        return true;
    for (uint64_t first = address / CLAIM_SIZE, last = (address + size - 1) / CLAIM_SIZE, end; first <= last;
         first = end + 1) {
        for (end = first; end <= last && !is_claimed(end);)
            end++;
        if (end == first || claim_units(first, end))
            continue;
        if (errno == ENOMEM)
            ob_log("%zu MiB of GPU memory do not fit in this process's addresses; raise `ulimit -v`", size >> 20);
        else
            ob_log("the server placed GPU memory at %#" PRIx64
                   ", where this program has memory of its own; run it again",
                   address);
        return false;
    }
    return true;
}

bool ob_window_has_claimed(uint64_t address)
{
    if (ob_likely(!has_claims))
        return false;
    ob_lock();
    bool found = is_claimed(address / CLAIM_SIZE);
    ob_unlock();
    return found;
}

void ob_window_clear(uint64_t address, size_t size)
{
    ob_reserve_addresses(address, size, MAP_FIXED);
}

bool ob_window_map(uint64_t address, size_t size)
{
    if (!is_reserved && !ob_reserve_addresses(address, size, MAP_FIXED_NOREPLACE))
        return false;
    void *memory = ob_pointer_to(address);
    if (mmap(memory, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
        ob_window_unmap(address, size);
        return false;
    }
    madvise(memory, size, MADV_HUGEPAGE);
    return true;
}

void ob_window_unmap(uint64_t address, size_t size)
{
    if (is_reserved)
        ob_window_clear(address, size);
    else
        munmap(ob_pointer_to(address), size);
}

CUresult ob_window_explain(CUresult result)
{
    static bool has_explained;
    ob_window window = ob_the_session.window;
    if (result == CUDA_ERROR_OUT_OF_MEMORY && window.size < OB_WINDOW_SIZE && !has_explained) {
        has_explained = true;
        ob_log("this process has only %" PRIu64 " GiB of addresses for the GPU, and a pool takes twice the GPU's size "
               "of them; use cudaMalloc, or a kernel with 48 address bits",
               (ob_window_end(window) - ob_window_worker_zone(window)) >> 30);
    }
    return result;
}
