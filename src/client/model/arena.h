/* An *arena* is the memory of one stream-ordered pool, which the client shares out by itself. It is a range of
 * addresses behind which the worker maps *chunks*. The program sees as reserved those that a driver's pool would hold.
 * The others are *spare*: mapped ahead of need, or kept for a while after the pool has released them. The caller holds
 * the client's lock. */
#pragma once

#include "client/model/extents.h"
#include "protocol/cuda/arena.h"

typedef enum ob_chunk_state { OB_CHUNK_ABSENT, OB_CHUNK_SPARE, OB_CHUNK_RESERVED, OB_CHUNK_STATES } ob_chunk_state;

typedef struct ob_arena {
    struct ob_arena *next;
    ob_session *session;
    CUdevice device;
    ob_handle pool;
    bool is_abandoned; /* its pool is destroyed */
    unsigned calls;    /* that are paused, and will go on using it */

    /* The pool's attributes. */
    bool follows_events, is_opportunistic, adds_dependencies;
    uint64_t threshold, used, most_used, most_reserved;
    ob_buffer peers; /* a CUmemAccessDesc for each other device that has access */

    CUdeviceptr base; /* zero until it first grows */
    ob_extents free;
    uint8_t *chunks; /* an ob_chunk_state for each */
    uint32_t chunk_count, counts[OB_CHUNK_STATES];
    uint32_t limit;         /* of reserved chunks; `chunk_count` for none */
    uint32_t allowance;     /* of spare chunks, as the worker last gave it */
    uint32_t recent_peak;   /* of reserved chunks, before the last release */
    int64_t last_turnover;  /* when a chunk last became spare, or was drawn on */
    ob_ticket read_ahead;   /* until it is done, the worker may read memory that has been freed */
    pthread_mutex_t change; /* held while the worker maps chunks or changes their access */
} ob_arena;

/* `max_size` is zero for no limit. Null when out of memory. */
ob_arena *ob_arena_new(ob_handle pool, CUdevice device, size_t max_size);

/* It goes once all its memory is freed. May pause. */
void ob_arena_abandon(ob_thread *thread, ob_arena *arena);

static inline uint64_t ob_arena_reserved(const ob_arena *arena)
{
    return (uint64_t)arena->counts[OB_CHUNK_RESERVED] * OB_CHUNK_SIZE;
}

static inline size_t ob_arena_span(const ob_arena *arena)
{
    return (size_t)arena->chunk_count * OB_CHUNK_SIZE;
}

/* The first chunk that lies wholly after `offset`. */
static inline uint32_t ob_chunk_after(uint64_t offset)
{
    return (uint32_t)((offset + OB_CHUNK_SIZE - 1) / OB_CHUNK_SIZE);
}

/* Whether some arena has this address. */
bool ob_arenas_hold(uint64_t address);

/* Reserves the chunks of a stretch that has just been taken from `free`. If the worker must map some, this pauses, and
 * the caller holds `change`. `*lacking` then says how much the device was short of, as far as that is known. */
CUresult ob_arena_reserve(ob_thread *thread, ob_arena *arena, uint64_t start, uint64_t end, size_t *lacking);

/* Call after a free or a change of threshold: the next synchronize may have something to release. */
void ob_arena_note_surplus(ob_arena *arena);

/* Releases what is over the threshold now. May pause. */
void ob_arena_release(ob_thread *thread, ob_arena *arena);

/* Makes a reserved chunk spare. All of it is free, though work may still use it. */
void ob_arena_unreserve(ob_thread *thread, ob_arena *arena, uint32_t chunk);

/* As cuMemPoolTrimTo. May pause. */
void ob_arena_trim(ob_thread *thread, ob_arena *arena, size_t kept);

/* For devices whose access the driver's pool has just changed. May pause. */
CUresult ob_arena_set_access(ob_thread *thread, ob_arena *arena, const CUmemAccessDesc *access, size_t count);
CUmemAccess_flags ob_arena_access(const ob_arena *arena, CUdevice device);

/* The others follow through `next`. */
ob_arena *ob_arenas_first(void);

/* ---- For the session of the thread's call ---- */

/* What is spare on a device, which the program is to see as free. */
size_t ob_arenas_spare_size(CUdevice device);

/* Each returns false if it frees nothing. The second takes unused reserves too, as a driver does that is short. */
bool ob_arenas_give_back_spare(ob_thread *thread);
bool ob_arenas_make_room(ob_thread *thread);

/* Gives back spare chunks that have not been wanted for a while. Returns whether any are left. */
bool ob_arenas_give_back_stale(ob_thread *thread);

/* Call at the end of a wait if `arenas_are_due`: a synchronize releases what is over each pool's threshold. May pause.
 */
void ob_arenas_after_wait(ob_thread *thread);
