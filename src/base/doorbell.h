/* A doorbell lets one thread wait for another: the waiter spins briefly, and then sleeps until the doorbell is rung. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/compiler.h"

/* The low bit says that someone sleeps; the rest counts wake-ups. Zero is a quiet doorbell. */
typedef struct ob_doorbell {
    _Atomic uint32_t state;
} ob_doorbell;

typedef bool (*ob_condition)(void *argument);

void ob_doorbell_wake_sleepers(ob_doorbell *doorbell);

/* Call after making a condition true. No system call unless someone sleeps. */
static inline void ob_doorbell_ring(ob_doorbell *doorbell)
{
    atomic_thread_fence(memory_order_seq_cst); /* pairs with the fetch-or in ob_doorbell_sleep */
    if (ob_unlikely(atomic_load_explicit(&doorbell->state, memory_order_relaxed) & 1))
        ob_doorbell_wake_sleepers(doorbell);
}

/* The same without the fence, for hot paths. It can miss a thread that is just falling asleep, so all who wait for
 * such a doorbell use `ob_doorbell_doze`. */
OB_INLINE void ob_doorbell_tap(ob_doorbell *doorbell)
{
    atomic_signal_fence(memory_order_seq_cst);
    if (ob_unlikely(atomic_load_explicit(&doorbell->state, memory_order_relaxed) & 1))
        ob_doorbell_wake_sleepers(doorbell);
}

/* Polls `ready` for as long as spinning is worth a core on this machine. Returns its last answer. */
bool ob_spin_until(ob_condition ready, void *argument);

/* For a link's lanes to call with each piece. A long and fast transfer can use every core, so nobody spins beside it.
 */
void ob_spin_note_bulk(void);

/* Sleeps until a condition holds, or for `timeout` nanoseconds (negative: no limit). Returns whether it holds. */
typedef bool (*ob_sleeper)(void *argument, int64_t timeout);

/* Waits until `ready`, on a thread that every round trip passes through. It spins for longer, while no other thread
 * wants its core. */
void ob_await_patiently(ob_condition ready, ob_sleeper sleep, void *argument);

/* Sleeps until `ready`, or for `timeout` nanoseconds (negative: no limit). Returns its last answer. */
bool ob_doorbell_sleep(ob_doorbell *doorbell, ob_condition ready, void *argument, int64_t timeout);

/* The same on a doorbell that may only be tapped. */
bool ob_doorbell_doze(ob_doorbell *doorbell, ob_condition ready, void *argument, int64_t timeout);

static inline void ob_doorbell_wait(ob_doorbell *doorbell, ob_condition ready, void *argument)
{
    if (!ob_spin_until(ready, argument))
        ob_doorbell_sleep(doorbell, ready, argument, -1);
}

void ob_doorbell_wait_patiently(ob_doorbell *doorbell, ob_condition ready, void *argument);
