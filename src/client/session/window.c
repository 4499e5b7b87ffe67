#include "client/session/window.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/log.h"
#include "base/reserve.h"
#include "base/sorted.h"
#include "client/session/entry.h"
#include "memwatch/mappings.h"

#define CLAIM_STEP (UINT64_C(2) << 20)

typedef struct claim {
    uint64_t start, end;
    ob_session *session;
} claim;

static bool is_reserved;
static ob_sorted claims; /* by their ends */
static _Atomic bool has_claims;

static bool is_address_space_limited(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

static bool take(ob_session *session, ob_window window)
{
    if (ob_window_end(window) > ob_address_space_end())
        return false;
    bool has_room = ob_reserve_addresses(window.start, window.size, MAP_FIXED_NOREPLACE);
    is_reserved = !is_address_space_limited();
    if (!has_room && (is_reserved || errno != ENOMEM)) /* the kernel looks for an overlap before it counts */
        return false;
    if (has_room && !is_reserved)
        munmap(ob_pointer_to(window.start), window.size);
    session->window = window;
    return true;
}

static bool take_between(ob_session *session, uint64_t start, uint64_t end, uint64_t size)
{
    for (; start < end; start += size)
        if (take(session, (ob_window){start, size}))
            return true;
    return false;
}

ob_status ob_window_choose(ob_session *session, unsigned count, ob_error *error)
{
    ob_window quarter = {OB_FIRST_WINDOW + session->number * OB_WINDOW_SIZE, OB_WINDOW_SIZE};
    if (count > 1 && take(session, quarter))
        return OB_OK;
    if (count > 1)
        return ob_error_set(error, OB_NO_MEMORY,
                            "several servers need the addresses from 64 to 80 TiB, which this process %s; use one",
                            ob_address_space_end() > OB_FIRST_WINDOW ? "uses itself" : "does not have");
    for (uint64_t size = OB_LARGEST_WINDOW; size >= OB_WINDOW_SIZE / 4; size /= 2)
        if (take_between(session, OB_FIRST_WINDOW, OB_FIRST_WINDOW + OB_LARGEST_WINDOW, size))
            return OB_OK;
    for (uint64_t size = OB_WINDOW_SIZE; size >= OB_SMALLEST_WINDOW; size /= 2)
        if (take_between(session, size, 4 * size, size))
            return OB_OK;
    return ob_error_set(error, OB_NO_MEMORY,
                        "this process has no %d GiB of addresses free in one piece for the GPU's memory; it has %d "
                        "address bits, and Outboard needs 39",
                        (int)(OB_SMALLEST_WINDOW >> 30), __builtin_ctzll(ob_address_space_end()));
}

static bool is_in_worker_zone(const ob_session *session, uint64_t address)
{
    return address >= ob_window_worker_zone(session->window) && address < ob_window_end(session->window);
}

static ob_session *zone_owner(uint64_t address)
{
    OB_EACH_SESSION (session)
        if (is_in_worker_zone(session, address))
            return session;
    return NULL;
}

static ob_session *claimant(uint64_t address)
{
    const claim *found = ob_sorted_above(&claims, address);
    return found != NULL && found->start <= address ? found->session : NULL;
}

ob_session *ob_window_holder(uint64_t address)
{
    ob_session *holder = zone_owner(address);
    if (holder != NULL || ob_likely(!has_claims))
        return holder;
    ob_lock();
    holder = claimant(address);
    ob_unlock();
    return holder;
}

bool ob_window_is_servers(uint64_t address)
{
    bool is_in_a_zone = zone_owner(address) != NULL;
    if (is_in_a_zone && is_reserved)
        return true;
    bool may_be = is_in_a_zone || (address >= OB_DRIVER_ZONE_START && address < OB_DRIVER_ZONE_END);
    return claimant(address) != NULL || (may_be && !ob_pages_mapped(address, address + 1));
}

static bool add_claim(claim wanted)
{
    claim *added = malloc(sizeof *added);
    if (added != NULL && ob_reserve_addresses(wanted.start, wanted.end - wanted.start, MAP_FIXED_NOREPLACE) &&
        ob_sorted_add(&claims, wanted.end, memcpy(added, &wanted, sizeof wanted))) {
        has_claims = true;
        return true;
    }
    free(added);
    return false;
}

static bool claim_gaps(ob_session *session, uint64_t start, uint64_t end)
{
    while (start < end) {
        const claim *next = ob_sorted_above(&claims, start);
        bool is_own = next != NULL && next->start <= start && next->session == session;
        uint64_t stop = is_own ? next->end : next != NULL && next->start > start ? ob_min(next->start, end) : end;
        if (!is_own && !add_claim((claim){start, stop, session}))
            return false;
        start = stop;
    }
    return true;
}

bool ob_window_claim(ob_session *session, uint64_t address, size_t size)
{
    if (size > ob_address_space_end() || address > ob_address_space_end() - size) {
        ob_log("the server placed %zu MiB of GPU memory at %#" PRIx64 ", beyond this process's addresses", size >> 20,
               address);
        return false;
    }
    if (size == 0 ||
        (is_reserved && is_in_worker_zone(session, address) && is_in_worker_zone(session, address + size - 1)) ||
        claim_gaps(session, address & ~(CLAIM_STEP - 1), ob_align_up(address + size, CLAIM_STEP)))
        return true;
    if (errno == ENOMEM)
        ob_log("%zu MiB of GPU memory do not fit in this process's addresses; raise `ulimit -v`", size >> 20);
    else
        ob_log("the server placed GPU memory at %#" PRIx64 ", where this program has memory of its own; run it again",
               address);
    return false;
}

void ob_window_release(ob_session *session)
{
    if (is_reserved && session->window.size != 0)
        munmap(ob_pointer_to(session->window.start), session->window.size);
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

CUresult ob_window_explain(const ob_session *session, CUresult result)
{
    static bool has_explained;
    ob_window window = session->window;
    if (result == CUDA_ERROR_OUT_OF_MEMORY && window.size < OB_WINDOW_SIZE && !has_explained) {
        has_explained = true;
        ob_log("this process has only %" PRIu64 " GiB of addresses for the GPU, and a pool takes twice the GPU's size "
               "of them; use cudaMalloc, or a kernel with 48 address bits",
               (ob_window_end(window) - ob_window_worker_zone(window)) >> 30);
    }
    return result;
}
