/* Work that the client does when a stream gets to it: the program's host functions, and uploads that must read their
 * source only then. A thread for each session runs them, in the order in which the worker asks. */
#pragma once

#include "client/model/model.h"

typedef struct ob_host_call {
    ob_session *session; /* set by ob_host_call_add, as is the next */
    int64_t queued_at;
    CUhostFn function;         /* one of these three */
    CUstreamCallback callback; /* with `stream` */
    const void *bytes;         /* with `size`: to send */
    void *data;
    CUstream stream;
    size_t size;
    ob_ticket returned; /* of a function that no stream waits for: is closed once it has run */
    bool owns_data;     /* `function` first fills `bytes`, which lie in `data`; that is freed once they are sent */
    bool lasting;       /* a graph holds it, so it may run any number of times, until it is removed */
} ob_host_call;

/* Gives the call an id for the worker to ask by. */
CUresult ob_host_call_add(const ob_thread *thread, const ob_host_call *call, uint64_t *id);
void ob_host_call_remove(uint64_t id);

/* Whether a stream may be waiting for a host function, or for a value. The caller holds the client's lock. */
bool ob_host_calls_may_hold(const ob_model *model);

ob_status ob_host_call_receive(ob_session *session, const ob_notice *notice);
