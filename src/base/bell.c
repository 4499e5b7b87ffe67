#include "base/bell.h"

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
#define SHORT_SPIN (50 * OB_MICROSECOND)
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

bool ob_spin_until(ob_condition ready, void *argument)
{
    if (ready(argument))
        return true;
    int64_t started = ob_now(), yielded = started;
    for (int64_t now = started; now - started < spin_limit(); now = ob_now()) {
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

bool ob_bell_sleep(ob_bell *bell, ob_condition ready, void *argument, int64_t timeout)
{
    int64_t deadline = ob_now() + timeout;
    for (;;) {
        uint32_t state = atomic_fetch_or(&bell->state, 1) | 1;
        if (ready(argument))
            return true;
        int64_t left = deadline - ob_now();
        if (timeout >= 0 && left <= 0)
            return false;
        struct timespec limit = {left / OB_SECOND, left % OB_SECOND};
        syscall(SYS_futex, &bell->state, FUTEX_WAIT_PRIVATE, state, timeout >= 0 ? &limit : NULL, NULL, 0);
        if (ready(argument))
            return true;
    }
}

void ob_bell_wake_sleepers(ob_bell *bell)
{
    uint32_t state = atomic_load(&bell->state);
    if ((state & 1) && atomic_compare_exchange_strong(&bell->state, &state, state + 1))
        syscall(SYS_futex, &bell->state, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}
