#include "memwatch/demand_paging.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/compiler.h"
#include "memwatch/faults.h"
#include "memwatch/mappings.h"

/* Older headers lack these. */
typedef struct move_request {
    uint64_t to, from, size, mode;
    int64_t moved;
} move_request;
#define MOVE_PAGES _IOWR(UFFDIO, 0x05, move_request)
enum { FEATURE_MOVE = 1 << 16 };

enum { HUGE_PAGE = 2 << 20 };

static bool open_faults(ob_paging *paging, uint64_t features)
{
    features |= UFFD_FEATURE_THREAD_ID;
    paging->sees_pins = (features & FEATURE_MOVE) != 0;
    paging->holds_system_calls = (paging->faults = ob_faults_open(0, features)) >= 0;
    return paging->holds_system_calls || (paging->faults = ob_faults_open(OB_FAULTS_OF_USER_MODE, features)) >= 0;
}

/* Aligned, so that a huge page moves whole. */
static uint8_t *map_aligned(size_t size)
{
    uint8_t *room =
        mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED)
        return NULL;
    size_t before = -(uintptr_t)room % HUGE_PAGE;
    munmap(room, before);
    munmap(room + before + size, HUGE_PAGE - before);
    return room + before;
}

bool ob_paging_open(ob_paging *paging)
{
    bool may_move = getenv("OUTBOARD_TEST_NO_PAGE_MOVES") == NULL;
    if (!(may_move && open_faults(paging, FEATURE_MOVE)) && !open_faults(paging, 0))
        return false;
    size_t size = OB_PAGING_SCRATCH_BYTES;
    if ((paging->scratch = map_aligned(size)) == NULL) {
        close(paging->faults);
        return false;
    }
    /* After mlockall, pages cannot be dropped. */
    if (madvise(paging->scratch, size, MADV_DONTNEED) == 0 &&
        (!paging->sees_pins || ob_paging_register(paging, (uintptr_t)paging->scratch, size)))
        return true;
    ob_paging_close(paging);
    return false;
}

void ob_paging_close(const ob_paging *paging)
{
    munmap(paging->scratch, OB_PAGING_SCRATCH_BYTES);
    close(paging->faults);
}

bool ob_paging_register(const ob_paging *paging, uintptr_t start, size_t size)
{
    return ob_faults_catch_absent(paging->faults, start, size);
}

void ob_paging_unregister(const ob_paging *paging, uintptr_t start, size_t size)
{
    ioctl(paging->faults, UFFDIO_UNREGISTER, &(struct uffdio_range){start, size});
}

void ob_paging_find_touched(uintptr_t start, size_t count, bool *touched)
{
    enum { AT_ONCE = 1024, PRESENT_OR_SWAPPED = 62 };
    uint64_t entries[AT_ONCE];
    int map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    for (size_t done = 0, size; done < count; done += size / sizeof *entries) {
        size = ob_min(count - done, AT_ONCE) * sizeof *entries;
        bool is_known =
            pread(map, entries, size, (off_t)((start / ob_page_size() + done) * sizeof *entries)) == (ssize_t)size;
        for (size_t i = 0; i < size / sizeof *entries; i++)
            touched[done + i] = !is_known || entries[i] >> PRESENT_OR_SWAPPED != 0;
    }
    if (map >= 0)
        close(map);
}

bool ob_paging_await_fault(const ob_paging *paging, int milliseconds, uintptr_t *page, int *thread_id)
{
    struct uffd_msg message;
    poll(&(struct pollfd){.fd = paging->faults, .events = POLLIN}, 1, milliseconds);
    if (read(paging->faults, &message, sizeof message) != sizeof message)
        return false;
    *page = message.arg.pagefault.address;
    *thread_id = (int)message.arg.pagefault.feat.ptid;
    return true;
}

/* Returns the size that it filled, or a negative errno. */
static int64_t fill_some(const ob_paging *paging, uintptr_t start, const uint8_t *bytes, size_t size)
{
    struct uffdio_copy copy = {start, (uintptr_t)bytes, size, 0, 0};
    struct uffdio_zeropage zeros = {{start, size}, 0, 0};
    if ((bytes != NULL ? ioctl(paging->faults, UFFDIO_COPY, &copy) : ioctl(paging->faults, UFFDIO_ZEROPAGE, &zeros)) ==
        0)
        return (int64_t)size;
    int64_t done = bytes != NULL ? copy.copy : zeros.zeropage;
    return done > 0 ? done : -errno;
}

bool ob_paging_fill(const ob_paging *paging, uintptr_t start, const void *bytes, size_t size)
{
    size_t page = ob_page_size();
    for (size_t done = 0; done < size;) {
        const uint8_t *from = bytes != NULL ? (const uint8_t *)bytes + done : NULL;
        int64_t filled = fill_some(paging, start + done, from, size - done);
        if (filled == -ENOENT) /* one call cannot span two mappings */
            filled = fill_some(paging, start + done, from, page);
        if (filled == -ENOMEM)
            return false;
        if (filled < 0 && filled != -EAGAIN) { /* it is there already, or was unmapped */
            ob_paging_wake(paging, start + done, page);
            filled = (int64_t)page;
        }
        done += filled > 0 ? (size_t)filled : 0;
    }
    return true;
}

uint8_t *ob_paging_map_movable(const ob_paging *paging, size_t size)
{
    uint8_t *memory = paging->sees_pins ? map_aligned(size) : NULL;
    if (memory != NULL) {
        madvise(memory, size, MADV_HUGEPAGE);
        madvise(memory, size, MADV_DONTFORK); /* a page that is shared with a child does not move */
    }
    return memory;
}

size_t ob_paging_move_in(const ob_paging *paging, uintptr_t start, const void *from, size_t size)
{
    move_request request = {start, (uintptr_t)from, size, 0, 0};
    ioctl(paging->faults, MOVE_PAGES, &request);
    return request.moved > 0 ? (size_t)request.moved : 0;
}

void ob_paging_wake(const ob_paging *paging, uintptr_t start, size_t size)
{
    ioctl(paging->faults, UFFDIO_WAKE, &(struct uffdio_range){start, size});
}

/* Returns the size that it moved. If that is zero, errno says why. */
static size_t move_some(const ob_paging *paging, uintptr_t start, size_t offset, size_t size)
{
    uint8_t *to = paging->scratch + offset;
    if (!paging->sees_pins) {
        int flags = MREMAP_MAYMOVE | MREMAP_FIXED | OB_REMAP_KEEP_SOURCE;
        return mremap((void *)(start + offset), size, size, flags, to) != MAP_FAILED ? size : 0;
    }
    move_request request = {(uintptr_t)to, start + offset, size, 0, 0};
    ioctl(paging->faults, MOVE_PAGES, &request);
    return request.moved > 0 ? (size_t)request.moved : 0;
}

/* A page that is still shared with a forked child, or that the program has dropped, moves only after a write. */
__attribute__((no_sanitize("address", "thread"))) static void make_own(uintptr_t page)
{
    uint8_t *byte = (void *)page, old = __atomic_load_n(byte, __ATOMIC_RELAXED);
    __atomic_compare_exchange_n(byte, &old, old, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

size_t ob_paging_take(const ob_paging *paging, uintptr_t start, size_t size)
{
    size_t page = ob_page_size(), done = 0;
    for (size_t moved; done < size; done += moved) {
        if ((moved = move_some(paging, start, done, size - done)) > 0)
            continue;
        if (errno == EBUSY || errno == ENOENT)
            make_own(start + done);
        if ((moved = move_some(paging, start, done, page)) == 0)
            break;
    }
    if (done >= HUGE_PAGE) /* Linux 6.14 then frees the empty page tables, which would split the next huge pages */
        madvise((void *)start, done, MADV_DONTNEED);
    return done;
}

void ob_paging_empty_scratch(const ob_paging *paging, size_t size)
{
    madvise(paging->scratch, size, MADV_DONTNEED);
}
