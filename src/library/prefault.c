#include "library/prefault.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/compiler.h"
#include "base/thread.h"

enum { HUGE_PAGE = 2 << 20, BYTES_A_THREAD = 8 << 20, MOST_THREADS = 4 };
enum { ADVICE_POPULATE_WRITE = 23 }; /* Linux 5.14 has it; where it fails, the lanes fault as they would have */

typedef struct step {
    uint8_t *bytes;
    size_t size;
} step;

void ob_prefault_add(ob_prefault *prefault, void *bytes, size_t size)
{
    if (prefault->thread_count > 0)
        ob_prefault_stop(prefault);
    size_t page = (size_t)getpagesize(), skipped = ob_align_up((size_t)bytes, page) - (size_t)bytes;
    if (size < skipped + page)
        return;
    uint8_t *at = (uint8_t *)bytes + skipped, *end = at + (size - skipped) / page * page;
    unsigned char residence = 0;
    if (mincore(at + (size_t)(end - at) / 2 / page * page, page, &residence) != 0 || (residence & 1))
        return; /* a buffer that is being used again */
    for (step *added; at < end && (added = (step *)ob_buffer_extend(&prefault->steps, sizeof *added)) != NULL;) {
        *added = (step){at, ob_min((size_t)(end - at), HUGE_PAGE - (size_t)at % HUGE_PAGE)};
        prefault->size += added->size;
        at += added->size;
    }
}

static void *populate(void *argument)
{
    ob_prefault *prefault = argument;
    const step *steps = (const step *)prefault->steps.bytes;
    for (size_t i; (i = atomic_fetch_add(&prefault->next, 1)) < prefault->steps.size / sizeof *steps;)
        madvise(steps[i].bytes, steps[i].size, ADVICE_POPULATE_WRITE);
    sem_post(&prefault->ended);
    return NULL;
}

void ob_prefault_start(ob_prefault *prefault)
{
    size_t wanted = ob_min(prefault->size / BYTES_A_THREAD, MOST_THREADS);
    cpu_set_t cores;
    if (wanted == 0)
        return;
    prefault->size = 0;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0)
        wanted = ob_min(wanted, (size_t)CPU_COUNT(&cores) / 2);
    sem_init(&prefault->ended, 0, 0);
    while (prefault->thread_count < wanted && ob_thread_start("ob-prefault", populate, prefault))
        prefault->thread_count++;
}

void ob_prefault_stop(ob_prefault *prefault)
{
    if (prefault->steps.size == 0)
        return;
    atomic_store(&prefault->next, prefault->steps.size / sizeof(step));
    while (prefault->thread_count > 0)
        prefault->thread_count -= sem_wait(&prefault->ended) == 0;
    ob_buffer_free(&prefault->steps);
    prefault->size = 0;
    atomic_store(&prefault->next, 0);
}
