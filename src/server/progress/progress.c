#include "server/progress/progress.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/thread.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/outbox.h"
#include "server/progress/mirror.h"
#include "server/progress/packed_download.h"

enum { NAP_MICROSECONDS = 100 };

#define TIME_FOR_A_REPLY (8 * OB_MICROSECOND)

typedef struct mark {
    struct mark *older;
    ob_lease lease;
    ob_handle context;
    ob_ticket ticket;
    size_t delivered;
    struct hold *hold; /* in the lease; not null until the stream has been let go */
} mark;

typedef struct hold {
    _Atomic uint32_t released, passed;
} hold;

/* Adding a mark takes no lock, so that the thread that launches never waits for a download to cross the link. */
static _Atomic(mark *) fresh_marks;
static _Atomic size_t mark_count;
static ob_doorbell mark_added;
static _Atomic unsigned waits; /* each will flush the outbox with its reply */

/* Guards `marks`, and is held until what was taken from it is in the outbox, so that nothing can overtake that. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static mark *marks; /* newest first */

CUresult ob_progress_refuse(CUresult result, ob_ticket ticket)
{
    if (ticket != 0)
        ob_outbox_send((ob_notice){.type = OB_NOTICE_DONE, .code = result, .subject = ticket}, NULL);
    return result;
}

static CUresult queue_word(CUstream stream, _Atomic uint32_t *word)
{
    return ob_driver.cuStreamWriteValue32_v2(stream, (CUdeviceptr)word, 1, CU_STREAM_WRITE_VALUE_DEFAULT);
}

static CUresult queue_hold(CUstream stream, hold *words)
{
    *words = (hold){0};
    CUresult result =
        ob_driver.cuStreamWaitValue32_v2(stream, (CUdeviceptr)&words->released, 1, CU_STREAM_WAIT_VALUE_EQ);
    if (result == CUDA_SUCCESS)
        result = queue_word(stream, &words->passed);
    if (result != CUDA_SUCCESS)
        words->passed = 1;
    return result;
}

static void watch(mark *added)
{
    added->older = atomic_load(&fresh_marks);
    mark_count++;
    while (!atomic_compare_exchange_weak(&fresh_marks, &added->older, added)) {
    }
    ob_doorbell_ring(&mark_added);
}

static CUresult add_mark(CUresult result, CUstream stream, mark wanted)
{
    mark *added = result == CUDA_SUCCESS ? malloc(sizeof *added) : NULL;
    if (result == CUDA_SUCCESS)
        result = added != NULL ? queue_word(stream, wanted.lease.word) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result != CUDA_SUCCESS) {
        free(added);
        ob_staging_end_lease(&wanted.lease);
        return ob_progress_refuse(result, wanted.ticket);
    }
    if (wanted.hold != NULL)
        result = queue_hold(stream, wanted.hold);
    wanted.context = ob_call_current()->context;
    *added = wanted;
    watch(added);
    return result;
}

CUresult ob_progress_mark(CUresult result, CUstream stream, const ob_lease *lease, ob_ticket ticket, size_t delivered)
{
    return add_mark(result, stream, (mark){.lease = *lease, .ticket = ticket, .delivered = delivered});
}

CUresult ob_progress_hold(CUstream stream, ob_ticket ticket)
{
    ob_lease lease;
    CUresult result = ob_staging_lease(sizeof(hold), &lease);
    return result == CUDA_SUCCESS
               ? add_mark(result, stream, (mark){.lease = lease, .ticket = ticket, .hold = (hold *)lease.bytes})
               : ob_progress_refuse(result, ticket);
}

CUresult ob_progress_mark_bare(CUstream stream, ob_ticket ticket)
{
    ob_lease lease;
    CUresult result = ob_staging_lease(0, &lease);
    return result == CUDA_SUCCESS ? ob_progress_mark(result, stream, &lease, ticket, 0)
                                  : ob_progress_refuse(result, ticket);
}

static void take_in_fresh_marks(void)
{
    if (atomic_load(&fresh_marks) == NULL)
        return;
    mark *newest = atomic_exchange(&fresh_marks, NULL), *oldest = newest;
    while (oldest->older != NULL)
        oldest = oldest->older;
    oldest->older = marks;
    marks = newest;
}

/* Removes the marks that were reached, and those of `abandoned`; returns them oldest first, chained through `older`.
 * Looking from the newest back means that a mark is never taken without every mark that its stream waited for. */
static mark *take_marks(ob_handle abandoned)
{
    take_in_fresh_marks();
    mark *taken = NULL;
    for (mark **at = &marks; *at != NULL;) {
        mark *each = *at;
        if (atomic_load_explicit(each->lease.word, memory_order_acquire) == 0 && each->context != abandoned) {
            at = &each->older;
            continue;
        }
        *at = each->older;
        each->older = taken;
        taken = each;
    }
    return taken;
}

/* The stream still has to read the lease, so the mark stays, for the word that says it has. */
static void release(mark *held, ob_notice done)
{
    if (held->ticket != 0)
        ob_outbox_add(done, NULL);
    held->hold->released = 1;
    held->lease.word = &held->hold->passed;
    held->hold = NULL;
    held->ticket = 0;
    watch(held);
    mark_count--;
}

static void report(mark *taken, ob_handle abandoned, CUresult if_unreached)
{
    for (mark *next; taken != NULL; taken = next) {
        next = taken->older;
        bool reached = atomic_load(taken->lease.word) != 0;
        ob_notice done = {.type = OB_NOTICE_DONE,
                          .code = reached ? CUDA_SUCCESS : if_unreached,
                          .subject = taken->ticket,
                          .size = reached ? taken->delivered : 0};
        if (taken->hold != NULL && reached && taken->context != abandoned) {
            release(taken, done);
            continue;
        }
        if (taken->ticket != 0 && !ob_packed_download_begin(done, taken->lease.bytes))
            ob_outbox_add_download(done, &taken->lease);
        else
            ob_staging_end_lease(&taken->lease);
        ob_packed_download_end();
        free(taken);
        mark_count--;
    }
}

static bool tells_the_client(const mark *taken)
{
    while (taken != NULL && taken->ticket == 0 && taken->hold == NULL)
        taken = taken->older;
    return taken != NULL;
}

static bool collect(bool after_wait, ob_handle abandoned, CUresult why)
{
    pthread_mutex_lock(&lock);
    mark *taken = take_marks(abandoned);
    bool any = taken != NULL;
    if (after_wait || tells_the_client(taken))
        ob_mirror_collect();
    report(taken, abandoned, why);
    pthread_mutex_unlock(&lock);
    return any;
}

void ob_progress_collect(bool after_wait)
{
    collect(after_wait, 0, CUDA_SUCCESS);
}

void ob_progress_abandon(ob_handle context, CUresult why)
{
    collect(true, context, why);
    ob_outbox_flush();
}

static bool has_marks(void *unused)
{
    (void)unused;
    return mark_count > 0;
}

void ob_progress_begin_wait(void)
{
    waits++;
}

void ob_progress_end_wait(void)
{
    ob_progress_collect(true);
    waits--;
}

/* A wait usually ends just after the last mark before it. Its reply then carries the ticket, and is not held up by a
 * message of ours. */
static bool leave_to_reply(void)
{
    if (waits == 0)
        return false;
    for (int64_t deadline = ob_now() + TIME_FOR_A_REPLY; ob_now() < deadline;)
        if (waits == 0)
            return true;
    return false;
}

static bool push_progress(void *unused)
{
    bool any = has_marks(unused) && collect(false, 0, CUDA_SUCCESS);
    if (any && !leave_to_reply())
        ob_outbox_flush();
    return any;
}

static void *watch_marks(void *unused)
{
    prctl(PR_SET_TIMERSLACK, (unsigned long)OB_MICROSECOND);
    for (;;) {
        if (ob_spin_until(push_progress, unused))
            continue;
        do {
            if (has_marks(unused))
                usleep(NAP_MICROSECONDS);
            else
                ob_doorbell_sleep(&mark_added, has_marks, unused, -1);
        } while (!push_progress(unused));
    }
    return NULL;
}

bool ob_progress_start(void)
{
    return ob_thread_start("ob-progress", watch_marks, NULL);
}

size_t ob_progress_wait_for_marks(ob_handle *contexts, size_t capacity)
{
    ob_doorbell_sleep(&mark_added, has_marks, NULL, -1);
    size_t count = 0;
    pthread_mutex_lock(&lock);
    take_in_fresh_marks();
    for (const mark *each = marks; each != NULL && count < capacity; each = each->older) {
        size_t i = 0;
        while (i < count && contexts[i] != each->context)
            i++;
        if (i == count)
            contexts[count++] = each->context;
    }
    pthread_mutex_unlock(&lock);
    return count;
}

bool ob_progress_is_idle(void)
{
    return !has_marks(NULL);
}
