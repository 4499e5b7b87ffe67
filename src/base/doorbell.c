#include "base/doorbell.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

/* Waking a sleeping core costs tens of microseconds, so with cores to spare we spin through a program's usual pauses.
 * With few, a spinning thread takes the core from the one that it waits for. */
enum { MANY_CORES = 8, POLLS_PER_CLOCK_READ = 8 };
#define LONG_SPIN (2 * OB_MILLISECOND)
#define PATIENT_SPIN (20 * OB_MILLISECOND) /* after a longer pause, a few wake-ups are 2% of it */
#define EARLY (2 * OB_MILLISECOND)
#define CROWDED_GAP (500 * OB_MICROSECOND)
#define SHORT_SPIN (50 * OB_MICROSECOND)
#define BULK_GAP (200 * OB_MICROSECOND)
#define LONG_BULK (2 * OB_MILLISECOND)
#define FIRST_NAP (100 * OB_MICROSECOND)
#define LONGEST_NAP (10 * OB_SECOND)
#define YIELD_INTERVAL (5 * OB_MICROSECOND)

static int64_t spin_limit(void)
{
    static _Atomic int64_t limit;
    int64_t known = atomic_load_explicit(&limit, memory_order_relaxed);
    if (known == 0) {
        cpu_set_t cores;
        bool few = sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) < MANY_CORES;
        known = few ? SHORT_SPIN : LONG_SPIN;
        atomic_store_explicit(&limit, known, memory_order_relaxed);
    }
    return known;
}

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static _Atomic int64_t bulk_began, last_bulk;

void ob_spin_note_bulk(void)
{
    int64_t now = ob_now();
    if (now - atomic_exchange_explicit(&last_bulk, now, memory_order_relaxed) > BULK_GAP)
        atomic_store_explicit(&bulk_began, now, memory_order_relaxed);
}

static bool cores_are_wanted(int64_t now)
{
    return now - atomic_load_explicit(&last_bulk, memory_order_relaxed) < BULK_GAP &&
           now - atomic_load_explicit(&bulk_began, memory_order_relaxed) > LONG_BULK;
}

static bool spin_for(int64_t limit, ob_condition ready, void *argument)
{
    if (ready(argument))
        return true;
    int64_t started = ob_now(), yielded = started;
    for (int64_t now = started; now - started < limit; now = ob_now()) {
        if (now - yielded > CROWDED_GAP && now - started > LONG_SPIN) /* another thread wants this core */
            break;
        if (now - started > SHORT_SPIN && cores_are_wanted(now))
            break;
        if (now - yielded > YIELD_INTERVAL) {
            sched_yield();
            yielded = now;
        }
        for (int i = 0; i < POLLS_PER_CLOCK_READ; i++) {
            relax();
            if (ready(argument))
                return true;
        }
    }
    return false;
}

bool ob_spin_until(ob_condition ready, void *argument)
{
    return spin_for(spin_limit(), ready, argument);
}

/* On a distant link, one round trip follows another. Each thread on the way would be asleep when its turn comes, so it
 * sleeps through most of the time that its last two long waits took, and spins from there. */
void ob_await_patiently(ob_condition ready, ob_sleeper sleep, void *argument)
{
    static _Thread_local int64_t last, expected;
    if (spin_limit() != LONG_SPIN) {
        if (!spin_for(SHORT_SPIN, ready, argument))
            sleep(argument, -1);
        return;
    }
    if (ready(argument))
        return;
    int64_t started = ob_now();
    bool is_over = expected + EARLY > PATIENT_SPIN &&
                   (spin_for(LONG_SPIN, ready, argument) || sleep(argument, expected - EARLY - LONG_SPIN));
    if (!is_over && !spin_for(PATIENT_SPIN, ready, argument))
        sleep(argument, -1);
    int64_t length = ob_now() - started;
    if (length > LONG_SPIN) {
        expected = length < last ? length : last;
        last = length;
    }
}

static void sleep_in(ob_doorbell *doorbell, uint32_t state, int64_t timeout)
{
    struct timespec limit = {timeout / OB_SECOND, timeout % OB_SECOND};
    syscall(SYS_futex, &doorbell->state, FUTEX_WAIT_PRIVATE, state, timeout >= 0 ? &limit : NULL, NULL, 0);
}

/* A tap is missed only while its thread's stores are still on their way, so a look a moment later sees them. */
bool ob_doorbell_doze(ob_doorbell *doorbell, ob_condition ready, void *argument, int64_t timeout)
{
    int64_t deadline = timeout >= 0 ? ob_now() + timeout : INT64_MAX;
    while (!ready(argument)) {
        uint32_t state = atomic_fetch_or(&doorbell->state, 1) | 1;
        if (ready(argument))
            return true;
        for (int64_t nap = FIRST_NAP; atomic_load(&doorbell->state) == state; nap = ob_min(nap * 8, LONGEST_NAP)) {
            int64_t left = deadline - ob_now();
            if (left <= 0)
                return false;
            sleep_in(doorbell, state, nap < left ? nap : left);
            if (ready(argument))
                return true;
        }
    }
    return true;
}

bool ob_doorbell_sleep(ob_doorbell *doorbell, ob_condition ready, void *argument, int64_t timeout)
{
    int64_t deadline = ob_now() + timeout;
    for (;;) {
        uint32_t state = atomic_fetch_or(&doorbell->state, 1) | 1;
        if (ready(argument))
            return true;
        int64_t left = deadline - ob_now();
        if (timeout >= 0 && left <= 0)
            return false;
        sleep_in(doorbell, state, timeout >= 0 ? left : -1);
        if (ready(argument))
            return true;
    }
}

void ob_doorbell_wake_sleepers(ob_doorbell *doorbell)
{
    uint32_t state = atomic_load(&doorbell->state);
    if ((state & 1) && atomic_compare_exchange_strong(&doorbell->state, &state, state + 1))
        syscall(SYS_futex, &doorbell->state, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

typedef struct awaited {
    ob_doorbell *doorbell;
    ob_condition ready;
    void *argument;
} awaited;

static bool is_ready(void *argument)
{
    const awaited *what = argument;
    return what->ready(what->argument);
}

static bool sleep_until_ready(void *argument, int64_t timeout)
{
    const awaited *what = argument;
    return ob_doorbell_sleep(what->doorbell, what->ready, what->argument, timeout);
}

void ob_doorbell_wait_patiently(ob_doorbell *doorbell, ob_condition ready, void *argument)
{
    ob_await_patiently(is_ready, sleep_until_ready, &(awaited){doorbell, ready, argument});
}
