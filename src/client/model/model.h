/* The model is the client's record of what exists on the GPUs and of what is still pending there, from which it answers
 * calls and decides whether they must wait. Devices, contexts, handles and addresses are unique in the process, so
 * their records are the process's. This is the rest: what holds for one session's server. It is under the client's
 * lock, unless it is atomic. */
#pragma once

#include <sys/queue.h>

#include "base/table.h"
#include "client/session/session.h"

typedef struct ob_mapped_word {
    uint64_t base, serial;
} ob_mapped_word;

typedef struct ob_model {
    /* Fixed by cuInit. */
    int loading_mode;            /* zero if unknown */
    uint64_t worker_address_end; /* of its address space */
    bool launches_block;

    ob_selection selected; /* commands.c */
    bool shares_memory;    /* or events, with a process that may count on a call without Async being in the driver */
    bool graphs_wait_for_values;
    _Atomic uint64_t synchronizations;        /* the program's own, whether or not they had to wait */
    _Atomic uint64_t upload_synchronizations; /* those of them that followed nothing but uploads */

    struct {
        LIST_HEAD(, ob_stream) busy; /* each whose work is not known to have finished, and perhaps others */
        _Atomic unsigned orphans;    /* marks at the end of destroyed streams */
        ob_ticket last_settle;
        uint64_t last_visible_work;
        bool has_lacked_marks; /* a call has had to wait, to learn of a stream that nobody had waited for */
    } backlog;
    struct {
        _Atomic unsigned outstanding; /* synchronizes that have returned, and are not over */
        unsigned allowance;           /* for those; zero until it was first used up */
        uint64_t latest_work;         /* before the last of them */
        uint64_t doubtful_work;       /* up to here, one may have covered any stream's work */
        const ob_thread *user;        /* the last to queue work */
        bool has_many_users;
        unsigned word_count;
        ob_mapped_word words[16]; /* that have mirrors, and whose addresses the device has not been given */
    } relaxed;
    _Atomic unsigned unreached_marks;      /* activity.c */
    LIST_HEAD(, ob_stream) unheld_streams; /* host_function.c */

    /* Counts the program's host functions that are queued and have not returned; each may still write host memory.
     * Whoever queues a graph's, or a wait for a value, counts it with a ticket. */
    _Atomic unsigned host_functions_pending;
    _Atomic unsigned unheld_functions; /* those of them that no stream waits for: see host_function.h */
    struct {                           /* under host_call.c's lock */
        bool has_runner;
        ob_host_delays *delays;
        _Atomic(struct ob_host_request *) first;
        struct ob_host_request *last;
        ob_doorbell arrived;
    } host_requests;

    struct {
        ob_table replies, proven;
        size_t bytes;
    } memo;
    struct {
        ob_table answers; /* of wire blocks */
        uint8_t *received;
        size_t learnt_bytes;
        bool uses_cache; /* else answers last for this session only */
    } remembered;

    struct { /* headroom.c */
        bool keeper_runs;
        _Atomic bool is_recalled;
    } headroom;
    struct { /* memory/reservation.c */
        bool was_asked_for;
        uint64_t base, size, next;
    } span;
    struct { /* memory/memory.c: the context and the latest work that a cuMemFree has waited for */
        uint64_t life, work;
    } last_free;
    struct ob_spares *spares;   /* null until there may be any */
    bool spares_are_due;        /* to be given back, once the device is idle */
    uint32_t spare_chunks_told; /* to the worker: see arena.c */
    bool arenas_are_due;        /* to release memory, at a synchronize */

    uint64_t possible_writes;         /* counts the commands that may change the device's memory */
    struct ob_read_ahead *read_ahead; /* null until there has been a read */
    _Atomic uint64_t reads;           /* the program's copies from the worker's memory to the host */

    struct ob_shelf *shelf;               /* memory/shelf.c */
    uint64_t next_host_address;           /* memory/host_memory.c */
    _Atomic(struct ob_mirrors *) mirrors; /* null until there has been one: see memory/mirror.c */
    _Atomic size_t mirror_count, mirrors_opening;
    _Atomic uint64_t mirror_diffs_sent;

    struct ob_arriving_dump *arriving_dump; /* for the thread that reads: see process/core_dump.c */
} ob_model;

/* That of the session of the thread's call. */
OB_INLINE ob_model *ob_model_of(const ob_thread *thread)
{
    return thread->session->model;
}

/* Whether the worker has a copy of any host memory, for its kernels. Needs no lock. */
static inline bool ob_model_has_mirrors(const ob_model *model)
{
    return model->mirror_count > 0 || model->mirrors_opening > 0;
}
