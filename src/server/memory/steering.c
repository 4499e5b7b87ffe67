#include "server/memory/steering.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/buffer.h"
#include "memwatch/mappings.h"
#include "server/core/outbox.h"
#include "server/quota/books.h"
#include "server/quota/headroom.h"

#define RUNWAY_SIZE (8 * OB_RUNWAY_LARGEST)

enum { MOST_PLUGS = 4096, MOST_STRAYS = 64 };

typedef struct span {
    uint64_t start, end;
} span;

/* One block's share of the runway. */
typedef struct slot {
    uint64_t address, end;
    size_t size;
    bool is_reserved; /* by us still */
} slot;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_runway runway;
static ob_window own_window;

static _Thread_local slot *aim;
static _Thread_local span last_mapping;

void ob_steering_start(ob_window window)
{
    own_window = window;
}

/* ---- The driver gets a large block's addresses from mmap, and this program's comes before the C library's. ---- */

static void *map(void *hint, size_t size, int access, int flags, int file, off_t offset)
{
    return ob_pointer_to((uint64_t)syscall(SYS_mmap, hint, size, (long)access, (long)flags, (long)file, offset));
}

static void release(uint64_t start, uint64_t end)
{
    if (start < end)
        munmap(ob_pointer_to(start), end - start);
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
__attribute__((visibility("default"))) void *mmap(void *hint, size_t size, int access, int flags, int file,
                                                  off_t offset)
{
    slot *wanted = aim;
    if (wanted != NULL && hint == NULL && access == PROT_NONE && (flags & MAP_ANONYMOUS) && size >= wanted->size &&
        size <= wanted->end - wanted->address) {
        hint = ob_pointer_to(wanted->address);
        if (wanted->is_reserved) { /* else an attempt has failed, and the driver has unmapped them */
            flags |= MAP_FIXED;
            release(ob_align_up(wanted->address + size, ob_page_size()), wanted->end);
        }
        wanted->is_reserved = false;
    }
    void *got = map(hint, size, access, flags, file, offset);
    if (got != MAP_FAILED && access == PROT_NONE)
        last_mapping = (span){ob_handle_of(got), ob_handle_of(got) + size};
    return got;
}

__attribute__((visibility("default"), alias("mmap"))) __typeof__(mmap64) mmap64;

/* ---- It first looks for a gap among the addresses that it has, so reservations plug those for a moment. ---- */

/* False if no gap was large enough, and the driver asked Linux. */
static bool plug(size_t size, uint64_t hint, ob_buffer *plugs)
{
    CUdeviceptr address;
    last_mapping = (span){0};
    if (ob_unmetered.cuMemAddressReserve(&address, size, OB_GRANULE, hint, 0) != CUDA_SUCCESS)
        return false;
    bool is_fresh = address >= last_mapping.start && address < last_mapping.end;
    span *kept = is_fresh ? NULL : (span *)ob_buffer_extend(plugs, sizeof *kept);
    if (kept != NULL)
        *kept = (span){address, address + size};
    else
        ob_unmetered.cuMemAddressFree(address, size);
    return kept != NULL;
}

/* With a hint that it cannot honour, the driver picks a reservation's addresses as it would a block's. */
static void plug_gaps(size_t least, ob_buffer *plugs)
{
    for (size_t size = least; plugs->size < MOST_PLUGS * sizeof(span);) {
        bool has_fitted = plug(size, own_window.start, plugs);
        if (!has_fitted && size == least)
            return;
        size = has_fitted ? 2 * size : least;
    }
}

static void pull(ob_buffer *plugs)
{
    for (const span *each = (const span *)plugs->bytes; each < (const span *)(plugs->bytes + plugs->size); each++)
        ob_unmetered.cuMemAddressFree(each->start, each->end - each->start);
    ob_buffer_free(plugs);
}

static CUresult steer(slot *wanted, CUdeviceptr *address, ob_buffer *plugs)
{
    plug_gaps(ob_align_up(wanted->size, OB_GRANULE), plugs);
    aim = wanted;
    CUresult result = ob_driver.cuMemAlloc_v2(address, wanted->size);
    aim = NULL;
    return result;
}

/* ---- The runway ---- */

/* The caller holds `lock`, as for `renew_if_short`. */
static bool take_slot(size_t size, slot *taken)
{
    ob_runway rest;
    uint64_t address = ob_runway_place(runway, size, &rest);
    if (address == 0)
        return false;
    release(runway.next, address);
    runway = rest;
    *taken = (slot){address, rest.next, size, true};
    return true;
}

static void leave_slot(const slot *taken)
{
    if (taken->is_reserved)
        release(taken->address, taken->end);
}

static void renew_if_short(void)
{
    if (runway.end - runway.next >= RUNWAY_SIZE / 2 || own_window.size < OB_WINDOW_SIZE)
        return;
    release(runway.next, runway.end);
    void *start = map(NULL, RUNWAY_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    runway = start != MAP_FAILED ? (ob_runway){ob_handle_of(start), ob_handle_of(start) + RUNWAY_SIZE} : (ob_runway){0};
    if (runway.next < ob_window_worker_zone(own_window) || runway.end > ob_window_end(own_window)) {
        release(runway.next, runway.end);
        runway = (ob_runway){0};
    }
}

CUresult ob_steering_try(CUdeviceptr *address, size_t size, ob_runway *rest)
{
    slot wanted;
    pthread_mutex_lock(&lock);
    renew_if_short();
    bool has_slot = take_slot(size, &wanted);
    ob_runway left = runway;
    pthread_mutex_unlock(&lock);
    *rest = (ob_runway){0};
    if (!has_slot)
        return ob_driver.cuMemAlloc_v2(address, size);
    ob_buffer plugs = {0};
    CUresult result = steer(&wanted, address, &plugs);
    pull(&plugs);
    leave_slot(&wanted);
    if (result == CUDA_SUCCESS && *address == wanted.address)
        *rest = left;
    return result;
}

/* A block strays if another thread has opened a gap meanwhile. Freeing it waits for the device, as that thread has. */
static CUresult allocate_in(void *argument)
{
    slot *wanted = argument;
    ob_buffer plugs = {0};
    CUdeviceptr address;
    CUresult result;
    for (int strays = 0; (result = steer(wanted, &address, &plugs)) == CUDA_SUCCESS && address != wanted->address;) {
        if (++strays > MOST_STRAYS)
            ob_outbox_give_up("its driver does not put a large block of GPU memory where it is told to");
        ob_driver.cuMemFree_v2(address);
        plug(ob_align_up(wanted->size, OB_GRANULE), address, &plugs);
    }
    pull(&plugs);
    return result;
}

CUresult ob_steering_draw(CUdeviceptr address, size_t size)
{
    CUdevice device;
    CUresult result = ob_driver.cuCtxGetDevice(&device);
    slot wanted;
    pthread_mutex_lock(&lock);
    bool has_slot = take_slot(size, &wanted);
    pthread_mutex_unlock(&lock);
    if (!has_slot)
        return CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        result = address == wanted.address
                     ? ob_headroom_draw(device, ob_align_up(size, OB_GRANULE), allocate_in, &wanted)
                     : CUDA_ERROR_INVALID_VALUE;
    leave_slot(&wanted);
    return result;
}
