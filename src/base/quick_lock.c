#include "base/quick_lock.h"

static bool has_taken(void *argument)
{
    ob_quick_lock *lock = argument;
    return !atomic_load_explicit(&lock->is_held, memory_order_relaxed) && ob_quick_lock_try(lock);
}

void ob_quick_lock_wait(ob_quick_lock *lock)
{
    if (!ob_spin_until(has_taken, lock))
        ob_doorbell_doze(&lock->opened, has_taken, lock, -1);
}
