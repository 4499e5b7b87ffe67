/* While a profiler or `outboard run --trace` is at work, the generated entry point of each function that may reach the
 * server brackets its call with these. They run without the client's lock. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "base/compiler.h"
#include "generated/calls.h"

typedef struct ob_traced_call {
    ob_op op;
    uint32_t callback_id; /* CUPTI's number for the function */
    const char *name;
    const void *parameters; /* a struct of them all */
    bool queues_work;       /* kernels, copies or memsets */

    uint32_t correlation; /* differs for each call, and is never zero */
    CUresult result;
    struct {
        bool is_told, is_called_back;
        uint64_t start, user_data;
    } observer;
} ob_traced_call;

extern _Atomic bool ob_calls_are_traced;
extern _Thread_local bool ob_is_in_traced_call;

OB_INLINE bool ob_call_needs_tracing(void)
{
    return ob_unlikely(atomic_load_explicit(&ob_calls_are_traced, memory_order_relaxed)) && !ob_is_in_traced_call;
}

void ob_traced_call_begin(ob_traced_call *call);

/* Returns `result`. */
CUresult ob_traced_call_end(ob_traced_call *call, CUresult result);
