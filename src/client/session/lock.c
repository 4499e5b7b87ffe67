#include "client/session/lock.h"

#include <stdlib.h>
#include <unistd.h>

#include "client/session/interrupt.h"
#include "client/session/records.h"
#include "client/session/session.h"

OB_CACHE_ALIGNED ob_client_lock ob_the_lock;

static void note_unfinished(ob_thread *thread)
{
    ob_the_lock.unfinished_calls += !thread->is_unfinished;
    thread->is_unfinished = true;
}

void ob_lock_note_overflow(unsigned number)
{
    note_unfinished(ob_this_thread);
    ob_this_thread->overflowed |= 1U << number;
}

static void clear_overflow(ob_thread *thread)
{
    for (unsigned number = 0; thread->overflowed != 0; thread->overflowed &= ~(1U << number++))
        if (thread->overflowed >> number & 1)
            ob_ring_clear_overflow(&ob_sessions[number]);
}

void ob_lock_finish_call(void)
{
    ob_thread *thread = ob_this_thread;
    if (thread == NULL || !thread->is_unfinished)
        return;
    clear_overflow(thread);
    if (thread->pauses > 0) /* this call was made by a callback, within one that has paused */
        return;
    if (ob_unlikely(thread->watches_interrupts))
        ob_interrupt_stop_watching(thread);
    ob_records_unpin(&thread->pin);
    thread->is_unfinished = false;
    ob_the_lock.unfinished_calls--;
}

void ob_pause_at_once(void)
{
    ob_thread *thread = ob_this_thread;
    note_unfinished(thread);
    ob_records_pin(&thread->pin);
    thread->pauses++;
    ob_quick_lock_release(&ob_the_lock.lock);
    if (ob_pause_is_forced())
        usleep(50);
}

void ob_pause(void)
{
    clear_overflow(ob_this_thread);
    ob_pause_at_once();
}

void ob_resume(void)
{
    ob_lock();
    ob_this_thread->pauses--;
}

void ob_lock_also(pthread_mutex_t *mutex)
{
    if (!ob_pause_is_forced() && pthread_mutex_trylock(mutex) == 0)
        return;
    ob_pause();
    pthread_mutex_lock(mutex);
    ob_resume();
}

void ob_lock_after_fork(void)
{
    ob_the_lock = (ob_client_lock){0};
    ob_records_after_fork();
}

#ifdef OB_TEST_PAUSES
static bool pauses_are_forced;

__attribute__((constructor)) static void read_setting(void)
{
    pauses_are_forced = getenv("OUTBOARD_TEST_PAUSES") != NULL;
}

bool ob_pause_is_forced(void)
{
    static _Thread_local unsigned seed;
    if (pauses_are_forced && seed == 0)
        seed = (unsigned)gettid();
    return pauses_are_forced && rand_r(&seed) % 2 == 0;
}
#endif
