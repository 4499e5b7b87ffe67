/* Work that the client does when a stream gets to it: the program's host functions, and uploads that must read their
 * source only then. One thread of ours runs them, in the order in which the worker asks. */
#pragma once

#include "base/error.h"
#include "client/session/thread.h"

typedef struct ob_host_call {
    CUhostFn function;         /* one of these three */
    CUstreamCallback callback; /* with `stream` */
    const void *bytes;         /* with `size`: to send */
    void *data;
    CUstream stream;
    size_t size;
    ob_ticket returned; /* if not zero, is closed once the call has run */
    bool owns_data;     /* `function` first fills `bytes`, which lie in `data`; that is freed once they are sent */
    bool lasting;       /* a graph holds it, so it may run any number of times, until it is removed */
} ob_host_call;

/* Gives the call an id for the worker to ask by. */
CUresult ob_host_call_add(const ob_host_call *call, uint64_t *id);
void ob_host_call_remove(uint64_t id);

/* Counts the program's functions that are queued and have not returned; each may still write host memory. Whoever
 * queues a lasting one, or a wait for a value, counts it with a ticket. */
extern _Atomic unsigned ob_host_functions_pending;

ob_status ob_host_call_receive(const ob_notice *notice);
