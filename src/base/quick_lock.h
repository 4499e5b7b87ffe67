/* A lock for short holds that are nearly always by one thread. It costs one atomic instruction where a mutex costs
 * two, and unlocking does not wait for earlier stores to reach other cores. All zeroes is an open lock. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "base/doorbell.h"

typedef struct ob_quick_lock {
    _Atomic bool is_held;
    ob_doorbell opened;
} ob_quick_lock;

OB_INLINE bool ob_quick_lock_try(ob_quick_lock *lock)
{
    return !atomic_exchange_explicit(&lock->is_held, true, memory_order_acquire);
}

void ob_quick_lock_wait(ob_quick_lock *lock);

OB_INLINE void ob_quick_lock_take(ob_quick_lock *lock)
{
    if (ob_unlikely(!ob_quick_lock_try(lock)))
        ob_quick_lock_wait(lock);
}

OB_INLINE void ob_quick_lock_release(ob_quick_lock *lock)
{
    atomic_store_explicit(&lock->is_held, false, memory_order_release);
    ob_doorbell_tap(&lock->opened);
}
