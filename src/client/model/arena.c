#include "client/model/arena.h"

#include <stdlib.h>

#include "base/clock.h"
#include "client/model/context.h"
#include "client/model/device.h"
#include "client/model/headroom.h"
#include "client/session/tickets.h"
#include "generated/client_calls.h"

enum {
    LEAST_AHEAD = 4, /* chunks. Beyond that, an arena doubles */
    BATCH = 256,     /* chunks in one posted command */
};

static ob_arena *arenas;

ob_arena *ob_arenas_first(void)
{
    return arenas;
}

/* As NVIDIA's pools, it has addresses for twice the device's memory, so that gaps do not leave it short of them. */
ob_arena *ob_arena_new(ob_handle pool, CUdevice device, size_t max_size)
{
    size_t total = ob_devices[device].facts.total_memory;
    uint32_t count = 2 * ob_chunk_after(total),
             limit = max_size != 0 && max_size < total ? ob_chunk_after(max_size) : count;
    count = ob_min(count, 4 * limit);
    ob_arena *arena = calloc(1, sizeof *arena + count);
    if (arena == NULL)
        return NULL;
    *arena = (ob_arena){
        .next = arenas,
        .session = ob_devices[device].session,
        .device = device,
        .pool = pool,
        .follows_events = true,
        .is_opportunistic = true,
        .adds_dependencies = true,
        .chunks = (uint8_t *)(arena + 1),
        .chunk_count = count,
        .limit = limit,
        .counts[OB_CHUNK_ABSENT] = count,
        .change = PTHREAD_MUTEX_INITIALIZER,
    };
    if (ob_extents_open(&arena->free, ob_arena_span(arena)))
        return arenas = arena;
    free(arena);
    return NULL;
}

bool ob_arenas_hold(uint64_t address)
{
    const ob_arena *arena = arenas;
    while (arena != NULL && (arena->base == 0 || address - arena->base >= ob_arena_span(arena)))
        arena = arena->next;
    return arena != NULL;
}

static void set_state(ob_arena *arena, uint32_t chunk, ob_chunk_state state)
{
    arena->counts[arena->chunks[chunk]]--;
    arena->counts[state]++;
    arena->chunks[chunk] = (uint8_t)state;
}

static uint32_t spare_chunks(CUdevice device)
{
    uint32_t count = 0;
    for (const ob_arena *arena = arenas; arena != NULL; arena = arena->next)
        count += arena->device == device ? arena->counts[OB_CHUNK_SPARE] : 0;
    return count;
}

size_t ob_arenas_spare_size(CUdevice device)
{
    return (size_t)spare_chunks(device) * OB_CHUNK_SIZE;
}

/* ---- Giving back ---- */

static bool is_in_turnover(const ob_arena *arena)
{
    return ob_now() - arena->last_turnover < OB_AHEAD_LIFE;
}

/* Tells the server how many spare chunks there are for other sessions to ask for, and returns that. */
static uint32_t tell_spare(ob_thread *thread, bool only_if_more)
{
    uint32_t count = 0, *told = &ob_model_of(thread)->spare_chunks_told;
    for (const ob_arena *arena = arenas; arena != NULL; arena = arena->next)
        count += arena->session == thread->session ? arena->counts[OB_CHUNK_SPARE] : 0;
    if (count > *told || (count < *told && !only_if_more))
        ob_submit_obArenaNoteSpare(thread, OB_POST, *told = count);
    return count;
}

/* Moves chunks that no work can use, last first, from state `from` to the one below, until `kept` are left. Those that
 * become absent go back to the driver. The extents have been settled. Returns how many it moved. */
static uint32_t demote(ob_thread *thread, ob_arena *arena, ob_chunk_state from, uint32_t kept)
{
    if (from == OB_CHUNK_SPARE && !ob_ticket_is_done(arena->read_ahead))
        return 0;
    uint32_t batch[BATCH], before = arena->counts[from];
    unsigned count = 0;
    for (size_t i = arena->free.count; i-- > 0 && arena->counts[from] > kept;) {
        const ob_extent *extent = &arena->free.all[i];
        uint32_t first = ob_chunk_after(extent->start), chunk = (uint32_t)(extent->end / OB_CHUNK_SIZE);
        while (extent->freed_at.trail == NULL && chunk-- > first && arena->counts[from] > kept) {
            if (arena->chunks[chunk] != from)
                continue;
            set_state(arena, chunk, from - 1);
            if (from == OB_CHUNK_SPARE)
                batch[count++] = chunk;
            if (count == BATCH) {
                ob_submit_obArenaShrink(thread, OB_POST, arena->base, batch, count, 0);
                count = 0;
            }
        }
    }
    if (count > 0)
        ob_submit_obArenaShrink(thread, OB_POST, arena->base, batch, count, 0);
    return before - arena->counts[from];
}

/* Gives back all that is spare, and reserved chunks beyond `kept`. Returns how many went. */
static uint32_t shrink_to(ob_thread *thread, ob_arena *arena, uint32_t kept)
{
    ob_extents_settle(&arena->free);
    demote(thread, arena, OB_CHUNK_RESERVED, kept);
    arena->recent_peak = 0;
    return demote(thread, arena, OB_CHUNK_SPARE, 0);
}

/* An arena keeps nothing more until the worker has allowed that again. */
static bool give_back(ob_thread *thread, uint32_t kept)
{
    uint32_t given = 0;
    for (ob_arena *arena = arenas; arena != NULL; arena = arena->next) {
        if (arena->session != thread->session)
            continue;
        given += shrink_to(thread, arena, kept);
        arena->allowance = 0;
    }
    tell_spare(thread, false);
    return given > 0;
}

bool ob_arenas_give_back_spare(ob_thread *thread)
{
    return give_back(thread, UINT32_MAX);
}

bool ob_arenas_make_room(ob_thread *thread)
{
    return give_back(thread, 0);
}

/* A program may count on another process finding the memory free. No more than the allowance is ever on its way. */
static void await_shrinking(ob_thread *thread)
{
    ob_submit_obArenaShrink(thread, OB_WAIT, 0, NULL, 0, 0);
}

void ob_arena_trim(ob_thread *thread, ob_arena *arena, size_t kept)
{
    if (shrink_to(thread, arena, ob_chunk_after(ob_min(kept, ob_arena_span(arena)))) > arena->allowance)
        await_shrinking(thread);
}

bool ob_arenas_give_back_stale(ob_thread *thread)
{
    for (ob_arena *arena = arenas; arena != NULL; arena = arena->next)
        if (arena->session == thread->session && arena->counts[OB_CHUNK_SPARE] > 0 && !is_in_turnover(arena))
            shrink_to(thread, arena, UINT32_MAX);
    return tell_spare(thread, false) > 0;
}

static void note_turnover(ob_thread *thread, ob_arena *arena)
{
    arena->last_turnover = ob_now();
    if (tell_spare(thread, true) > 0)
        ob_headroom_keep_watch(thread);
}

static void destroy(ob_thread *thread, ob_arena *arena)
{
    ob_arena **link = &arenas;
    while (*link != arena)
        link = &(*link)->next;
    *link = arena->next;
    if (arena->base != 0)
        ob_submit_obArenaShrink(thread, OB_POST, arena->base, NULL, 0, ob_arena_span(arena));
    ob_extents_close(&arena->free);
    ob_buffer_free(&arena->peers);
    free(arena);
}

/* False if a later synchronize may release more, with no further free. Sets `*is_much` if that was more than the
 * allowance. */
static bool release(ob_thread *thread, ob_arena *arena, bool *is_much)
{
    uint32_t reserved = arena->counts[OB_CHUNK_RESERVED];
    bool is_clear = ob_extents_settle(&arena->free) && ob_ticket_is_done(arena->read_ahead);
    uint32_t kept = (uint32_t)ob_min(arena->threshold / OB_CHUNK_SIZE, arena->chunk_count);
    if (demote(thread, arena, OB_CHUNK_RESERVED, kept) > 0) {
        uint32_t others = spare_chunks(arena->device) - arena->counts[OB_CHUNK_SPARE];
        *is_much |= demote(thread, arena, OB_CHUNK_SPARE, arena->allowance - ob_min(arena->allowance, others)) > 0;
        arena->recent_peak = reserved;
        note_turnover(thread, arena);
    }
    if (!arena->is_abandoned)
        return is_clear || arena->counts[OB_CHUNK_RESERVED] <= kept;
    demote(thread, arena, OB_CHUNK_SPARE, 0);
    if (is_clear && arena->free.taken == 0 && arena->calls == 0)
        destroy(thread, arena);
    return is_clear;
}

static bool has_surplus(const ob_arena *arena)
{
    return ob_arena_reserved(arena) > arena->threshold || arena->is_abandoned;
}

void ob_arena_note_surplus(ob_arena *arena)
{
    if (has_surplus(arena))
        arena->session->model->arenas_are_due = true;
}

void ob_arenas_after_wait(ob_thread *thread)
{
    if (thread->entry != OB_OP_cuStreamSynchronize && thread->entry != OB_OP_cuEventSynchronize &&
        thread->entry != OB_OP_cuCtxSynchronize && thread->entry != OB_OP_cuCtxSynchronize_v2)
        return;
    bool is_done = true, is_much = false;
    for (ob_arena *arena = arenas, *next; arena != NULL; arena = next) {
        next = arena->next;
        if (arena->session == thread->session && has_surplus(arena))
            is_done &= release(thread, arena, &is_much);
    }
    ob_model_of(thread)->arenas_are_due = !is_done;
    if (is_much)
        await_shrinking(thread);
}

void ob_arena_release(ob_thread *thread, ob_arena *arena)
{
    bool is_much = false;
    if (has_surplus(arena))
        release(thread, arena, &is_much);
    if (is_much)
        await_shrinking(thread);
}

void ob_arena_abandon(ob_thread *thread, ob_arena *arena)
{
    arena->is_abandoned = true;
    arena->threshold = 0;
    ob_arena_note_surplus(arena);
    ob_arena_release(thread, arena);
}

void ob_arena_unreserve(ob_thread *thread, ob_arena *arena, uint32_t chunk)
{
    set_state(arena, chunk, OB_CHUNK_SPARE);
    note_turnover(thread, arena);
}

/* ---- Growing ---- */

/* Appends up to `most` of the chunks from `first` to `end` that are absent, or else of those that are not. */
static unsigned list_chunks(const ob_arena *arena, uint32_t first, uint32_t end, bool absent, uint32_t most,
                            uint32_t *list)
{
    unsigned count = 0;
    for (uint32_t chunk = first; chunk < end && count < most; chunk++)
        if ((arena->chunks[chunk] == OB_CHUNK_ABSENT) == absent)
            list[count++] = chunk;
    return count;
}

static CUresult grow(ob_thread *thread, ob_arena *arena, uint32_t first, uint32_t end, size_t *lacking)
{
    uint32_t *list = malloc(arena->chunk_count * sizeof *list);
    if (list == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    ob_arena_wish wish = {ob_arena_span(arena), list_chunks(arena, first, end, true, UINT32_MAX, list), 0,
                          spare_chunks(arena->device)};
    uint32_t mapped = arena->chunk_count - arena->counts[OB_CHUNK_ABSENT] + wish.needed;
    if (is_in_turnover(arena))
        wish.expected = arena->recent_peak - ob_min(arena->recent_peak, mapped);
    uint32_t ahead = ob_max(wish.expected, ob_min(ob_max(mapped, LEAST_AHEAD), OB_MAX_SPARE_CHUNKS));
    ahead = ob_min(ahead, arena->limit - ob_min(arena->limit, mapped));
    unsigned count = wish.needed + list_chunks(arena, end, arena->chunk_count, true, ahead, list + wish.needed);

    ob_context *target = thread->target, *primary = ob_devices[arena->device].primary;
    if (ob_thread_call_context(thread)->facts.device != arena->device && primary != NULL && primary->active)
        thread->target = primary; /* only a context of that device can say what is free there */
    CUdeviceptr base = arena->base;
    ob_arena_growth growth = {0};
    CUresult result = ob_call_obArenaGrow(thread, &base, arena->device, wish, list, count,
                                          (const CUmemAccessDesc *)arena->peers.bytes,
                                          arena->peers.size / sizeof(CUmemAccessDesc), &growth);
    thread->target = target;
    size_t needed = (size_t)wish.needed * OB_CHUNK_SIZE;
    *lacking = needed - ob_min(needed, growth.available);
    if (result == CUDA_SUCCESS && (growth.made < wish.needed || growth.made > count || base == 0))
        result = ob_session_refuse_reply(thread->session);
    if (result == CUDA_SUCCESS) {
        arena->base = base;
        arena->allowance = growth.allowance;
        for (uint32_t i = 0; i < growth.made; i++)
            set_state(arena, list[i], OB_CHUNK_SPARE);
        ob_device_note_taken(arena->device, (size_t)growth.made * OB_CHUNK_SIZE);
    }
    free(list);
    return result;
}

CUresult ob_arena_reserve(ob_thread *thread, ob_arena *arena, uint64_t start, uint64_t end, size_t *lacking)
{
    uint32_t first = (uint32_t)(start / OB_CHUNK_SIZE), after = ob_chunk_after(end);
    CUresult result = memchr(arena->chunks + first, OB_CHUNK_ABSENT, after - first) != NULL
                          ? grow(thread, arena, first, after, lacking)
                          : CUDA_SUCCESS;
    if (result != CUDA_SUCCESS || memchr(arena->chunks + first, OB_CHUNK_SPARE, after - first) == NULL)
        return result;
    for (uint32_t chunk = first; chunk < after; chunk++)
        set_state(arena, chunk, OB_CHUNK_RESERVED);
    arena->most_reserved = ob_max(arena->most_reserved, ob_arena_reserved(arena));
    note_turnover(thread, arena);
    return CUDA_SUCCESS;
}

/* ---- Peers ---- */

static CUmemAccessDesc *find_peer(const ob_arena *arena, CUdevice device)
{
    CUmemAccessDesc *peers = (CUmemAccessDesc *)arena->peers.bytes;
    for (size_t i = 0; i < arena->peers.size / sizeof *peers; i++)
        if (peers[i].location.id == device)
            return &peers[i];
    return NULL;
}

CUmemAccess_flags ob_arena_access(const ob_arena *arena, CUdevice device)
{
    const CUmemAccessDesc *peer = find_peer(arena, device);
    return device == arena->device ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
           : peer != NULL          ? peer->flags
                                   : CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

static bool note_peer(ob_arena *arena, CUmemAccessDesc access)
{
    CUmemAccessDesc *peer = find_peer(arena, access.location.id);
    if (access.flags == CU_MEM_ACCESS_FLAGS_PROT_NONE) {
        arena->peers.size -= sizeof *peer;
        memmove(peer, arena->peers.bytes + arena->peers.size, sizeof *peer);
        return true;
    }
    if (peer == NULL && (peer = (CUmemAccessDesc *)ob_buffer_extend(&arena->peers, sizeof *peer)) == NULL)
        return false;
    *peer = access;
    return true;
}

/* It is posted, so that no chunk is given back while the worker is at it. The driver has just allowed the same. */
CUresult ob_arena_set_access(ob_thread *thread, ob_arena *arena, const CUmemAccessDesc *access, size_t count)
{
    arena->calls++;
    ob_lock_also(&arena->change);
    arena->calls--;
    CUresult result = CUDA_SUCCESS;
    for (const CUmemAccessDesc *each = access; result == CUDA_SUCCESS && each < access + count; each++) {
        if (each->location.type != CU_MEM_LOCATION_TYPE_DEVICE || each->location.id == arena->device ||
            each->flags == ob_arena_access(arena, each->location.id))
            continue;
        result = note_peer(arena, *each) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
        for (uint32_t first = 0, batch[BATCH]; result == CUDA_SUCCESS && first < arena->chunk_count; first += BATCH) {
            uint32_t end = ob_min(first + BATCH, arena->chunk_count);
            unsigned mapped = list_chunks(arena, first, end, false, BATCH, batch);
            if (mapped > 0)
                result = ob_submit_obArenaSetAccess(thread, OB_POST, arena->base, batch, mapped, each, 1);
        }
    }
    pthread_mutex_unlock(&arena->change);
    return result;
}
