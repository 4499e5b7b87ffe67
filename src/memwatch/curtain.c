#include "memwatch/curtain.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/compiler.h"
#include "memwatch/faults.h"

enum { MOST_SPANS = 1024 };

typedef struct span {
    uintptr_t start, end, hidden_at;
    int faults;
} span;

struct ob_curtain {
    int faults;
    bool holds_system_calls;
    sigset_t signals; /* as they were: a handler that touched a hidden page would wait for its own thread */
    size_t count;
    span spans[MOST_SPANS];
};

/* A child that was forked meanwhile would have zeros in place of the hidden pages. */
static pthread_mutex_t drawn = PTHREAD_MUTEX_INITIALIZER;

static void before_fork(void)
{
    pthread_mutex_lock(&drawn);
}

static void after_fork(void)
{
    pthread_mutex_unlock(&drawn);
}

static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork, after_fork);
}

ob_curtain *ob_curtain_open(void)
{
    static pthread_once_t watching = PTHREAD_ONCE_INIT;
    pthread_once(&watching, watch_forks);
    ob_curtain *curtain = calloc(1, sizeof *curtain);
    if (curtain == NULL)
        return NULL;
    curtain->holds_system_calls = (curtain->faults = ob_faults_open(0, 0)) >= 0;
    if (curtain->holds_system_calls || (curtain->faults = ob_faults_open(OB_FAULTS_OF_USER_MODE, 0)) >= 0)
        return curtain;
    free(curtain);
    return NULL;
}

void ob_curtain_close(ob_curtain *curtain)
{
    if (curtain != NULL)
        close(curtain->faults);
    free(curtain);
}

bool ob_curtain_holds_system_calls(const ob_curtain *curtain)
{
    return curtain->holds_system_calls;
}

void ob_curtain_cover(ob_curtain *curtain, uintptr_t start, uintptr_t end, int faults)
{
    if (start < end && curtain->count < MOST_SPANS)
        curtain->spans[curtain->count++] = (span){start, end, start, faults >= 0 ? faults : curtain->faults};
}

static int by_start(const void *left, const void *right)
{
    const span *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

static void join_overlaps(ob_curtain *curtain)
{
    qsort(curtain->spans, curtain->count, sizeof(span), by_start);
    span *last = curtain->spans;
    for (const span *next = last + 1; next < curtain->spans + curtain->count; next++) {
        if (next->start < last->end)
            last->end = ob_max(last->end, next->end);
        else
            *++last = *next;
    }
    curtain->count = (size_t)(last + 1 - curtain->spans);
}

static void hide(const ob_curtain *curtain, span *pages)
{
    size_t size = pages->end - pages->start;
    if (!ob_faults_catch_absent(pages->faults, pages->start, size))
        return;
    void *moved = mremap((void *)pages->start, size, size, MREMAP_MAYMOVE | OB_REMAP_KEEP_SOURCE, NULL);
    if (moved != MAP_FAILED)
        pages->hidden_at = (uintptr_t)moved;
    else if (pages->faults == curtain->faults)
        ioctl(curtain->faults, UFFDIO_UNREGISTER, &(struct uffdio_range){pages->start, size});
}

void ob_curtain_draw(ob_curtain *curtain)
{
    if (curtain->count == 0)
        return;
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &curtain->signals);
    pthread_mutex_lock(&drawn);
    join_overlaps(curtain);
    for (size_t i = 0; i < curtain->count; i++)
        hide(curtain, &curtain->spans[i]);
}

static int by_containment(const void *address, const void *pages)
{
    uintptr_t at = *(const uintptr_t *)address;
    return (at >= ((const span *)pages)->end) - (at < ((const span *)pages)->start);
}

uintptr_t ob_curtain_behind(ob_curtain *curtain, uintptr_t address)
{
    const span *found = bsearch(&address, curtain->spans, curtain->count, sizeof(span), by_containment);
    return found != NULL ? found->hidden_at + (address - found->start) : address;
}

bool ob_curtain_lift(ob_curtain *curtain)
{
    if (curtain->count == 0)
        return true;
    bool is_whole = true;
    for (const span *pages = curtain->spans; pages < curtain->spans + curtain->count; pages++) {
        if (pages->hidden_at == pages->start)
            continue;
        size_t size = pages->end - pages->start;
        is_whole &= mremap((void *)pages->hidden_at, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, (void *)pages->start) !=
                    MAP_FAILED;
        if (pages->faults != curtain->faults) /* a mapping that moves leaves its descriptor behind */
            is_whole &= ob_faults_catch_absent(pages->faults, pages->start, size);
        ioctl(pages->faults, UFFDIO_WAKE, &(struct uffdio_range){pages->start, size});
    }
    curtain->count = 0;
    pthread_mutex_unlock(&drawn);
    pthread_sigmask(SIG_SETMASK, &curtain->signals, NULL);
    return is_whole;
}
