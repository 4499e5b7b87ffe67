/* Releases as the kernel reports them, whoever makes them.
 *
 * The descriptor is not the one that tracks writes: that one would then need a reader too, and every unmap of pinned
 * memory would wait for it. Whichever comes second to a range is refused, and does without. */
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "base/compiler.h"
#include "base/thread.h"
#include "memwatch/events.h"
#include "memwatch/faults.h"
#include "memwatch/mappings.h"

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static bool tried;           /* under start_lock */
static uintptr_t probe_page; /* written before `faults` is */
static atomic_int faults = -1;

static void publish(const struct uffd_msg *message)
{
    if (message->event == UFFD_EVENT_REMAP)
        ob_events_publish(OB_MEMORY_UNMAPPED, message->arg.remap.from, message->arg.remap.len, "kernel");
    else if (message->event == UFFD_EVENT_UNMAP || message->event == UFFD_EVENT_REMOVE)
        ob_events_publish(OB_MEMORY_UNMAPPED, message->arg.remove.start,
                          message->arg.remove.end - message->arg.remove.start, "kernel");
}

static void *read_events(void *descriptor)
{
    struct pollfd waiting = {.fd = (int)(intptr_t)descriptor, .events = POLLIN};
    for (bool open = true; open;) {
        poll(&waiting, 1, -1);
        /* The read lets the releasing thread go on, so the lock must be ours by then. */
        ob_events_lock();
        struct uffd_msg message;
        if (read(waiting.fd, &message, sizeof message) == sizeof message)
            publish(&message);
        else
            open = errno == EAGAIN || errno == EINTR;
        if (!open)
            faults = -1;
        ob_events_unlock();
    }
    return NULL;
}

static void reset_in_child(void)
{
    if (faults >= 0)
        close(faults);
    faults = -1;
    tried = false;
    start_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void prepare_for_forks(void)
{
    pthread_atfork(NULL, NULL, reset_in_child);
}

static void start(void)
{
    int opened = ob_faults_open(OB_FAULTS_OF_USER_MODE,
                                UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP);
    if (opened < 0)
        return;
    void *page = mmap(NULL, ob_page_size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    probe_page = (uintptr_t)page;
    if (page != MAP_FAILED && ob_faults_claim(opened, probe_page, probe_page + ob_page_size()) &&
        ob_thread_start("ob-memory", read_events, (void *)(intptr_t)opened)) {
        faults = opened;
        return;
    }
    close(opened);
    if (page != MAP_FAILED)
        munmap(page, ob_page_size());
}

/* Lifts a protection that was never set. Zero only if some descriptor holds each mapping there; otherwise errno. */
static int probe(int descriptor, uintptr_t start, uintptr_t end)
{
    /* An unmap frees the addresses before it queues its event, so another thread can be using them already. From before
     * the unmap until the event is read, the kernel answers this request with EAGAIN. */
    struct uffdio_writeprotect request = {{start, end - start}, UFFDIO_WRITEPROTECT_MODE_DONTWAKE};
    while (ioctl(descriptor, UFFDIO_WRITEPROTECT, &request) != 0) {
        if (errno != EAGAIN)
            return errno;
        sched_yield();
    }
    return 0;
}

bool ob_events_are_watched(uintptr_t start, uintptr_t end)
{
    return probe(faults, start, end) == 0 && ob_faults_claim(faults, start, end); /* which fails if it is another's */
}

bool ob_memory_watch(const void *address, size_t size)
{
    pthread_mutex_lock(&start_lock);
    if (!tried)
        start();
    tried = true;
    pthread_mutex_unlock(&start_lock);

    /* A file's pages can be taken away with no event. Whole mappings are claimed because a part would split one, and
     * the program's mremap of it would then fail. */
    uintptr_t first = (uintptr_t)address;
    ob_mappings found;
    if (faults < 0 || first + size <= first || !ob_mappings_find(first, first + size, &found) || !found.readable ||
        !found.unshared || !found.anonymous)
        return false;
    uintptr_t page = ob_page_size();
    if (ob_caches_overlap(found.start, found.end) &&
        probe(faults, first & ~(page - 1), ob_align_up(first + size, page)) != 0)
        ob_caches_forget(found.start, found.end); /* once watched, it would pass for what was there before */
    return ob_faults_claim(faults, found.start, found.end);
}

bool ob_memory_settle(void)
{
    int descriptor = faults;
    if (descriptor < 0 || probe(descriptor, probe_page, probe_page + ob_page_size()) != 0)
        return false;
    ob_events_lock();
    ob_events_unlock();
    return true;
}
