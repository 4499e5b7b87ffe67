/* The records of contexts. */
#pragma once

#include "client/model/stream.h"

typedef struct ob_known_limit {
    size_t value;
    uint64_t as_of, life;
} ob_known_limit;

/* Never freed, because any thread's stack may still hold it; so it can be read without the client's lock. */
struct ob_context {
    ob_node node; /* owns the context's streams, events, modules and memory */
    ob_session *session;
    _Atomic(ob_context *) older;
    bool is_primary;
    ob_context *parent; /* of a green context: the primary one */
    CUgreenCtx green;
    _Atomic bool active;
    _Atomic CUresult fault;
    ob_context_facts facts;
    uint64_t life;          /* differs between contexts, and after a reset; zero while not active */
    uint64_t settings;      /* changes whenever a limit, flag or preference may have */
    uint64_t history;       /* a hash of its device and of those changes, the same in every session; zero for none */
    uint64_t stack_changes; /* counts first launches of kernels with a stack, which may raise its limit */
    ob_known_limit stack_limit;
    unsigned users; /* of one that is not primary: its creation, and each cuCtxAttach */

    ob_stream legacy;
    uint64_t last_work, last_blocking_work, synced; /* as in ob_stream */
    uint64_t last_orphaned_work; /* of streams that were destroyed before it was known to have finished */
    uint64_t last_unsynced_work; /* of streams that were destroyed before a wait had covered it */
    uint64_t last_wait;          /* the latest work that all its streams wait for: see cuCtxWaitEvent */

    _Atomic(struct ob_stored *) stored; /* see context_storage.h */
};

/* A record for a context that the worker is about to create under `node.id`; null when out of memory. */
ob_context *ob_context_new(ob_session *session);
void ob_context_activate(ob_context *context, const ob_context_facts *facts);
/* Call before the worker destroys it: tells those who stored something in it, and drops all that it owns. */
void ob_context_deactivate(ob_context *context);
/* The same for a green context, which keeps what it owns until its parent ends. */
void ob_context_retire(ob_context *context);

/* The one whose memory, events and functions `context` uses: itself, unless it is green. Null for null. */
static inline ob_context *ob_context_root(ob_context *context)
{
    return context != NULL && context->parent != NULL ? context->parent : context;
}

/* The others follow through `older`. */
ob_context *ob_context_newest(void);

/* Any that is active on that server, or null. Needs no lock. */
ob_context *ob_context_on(const ob_session *session);

/* Null if there never was one; it may have been destroyed since. Needs no lock. */
ob_context *ob_context_with_handle(ob_handle handle);

/* The context that `handle` names, or the current one for null, if it is active. Needs no lock. */
static inline CUresult ob_context_resolve(const ob_thread *thread, CUcontext handle, ob_context **context)
{
    *context = handle == NULL ? thread->context : ob_context_with_handle(ob_handle_of(handle));
    if (ob_unlikely(*context == NULL))
        return CUDA_ERROR_INVALID_CONTEXT;
    return ob_likely((*context)->active) ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

/* The current context, if it is active and has not faulted. */
static inline CUresult ob_context_usable(const ob_thread *thread, ob_context **context)
{
    CUresult result = ob_context_resolve(thread, NULL, context);
    return result == CUDA_SUCCESS ? (*context)->fault : result;
}

/* `op` has set a limit, flag or preference. */
void ob_context_note_setting(ob_context *context, ob_op op, uint64_t which, uint64_t value);

/* Waits for all its work, if it has any that was not waited for. */
CUresult ob_context_synchronize(ob_thread *thread, ob_context *context);

/* `context` may be null. Needs no lock. */
void ob_context_note_fault(ob_context *context, CUresult fault);
