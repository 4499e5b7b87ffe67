/* The lowest stretch that fits is taken. That keeps an arena compact, and a program with one stream gets the same
 * addresses however fast its GPU is, so a step that fitted once fits again. */
#include "client/memory/pool_carving.h"

#include "client/model/capture.h"
#include "client/session/window.h"
#include "generated/client_calls.h"

enum { ALIGNMENT = 512 };

/* The driver counts its buffers up from one; ours must not meet them. */
#define BUFFER_IDS (UINT64_C(1) << 62)

typedef struct request {
    ob_thread *thread;
    ob_arena *arena;
    ob_stream *stream;
    uint64_t size;
    bool may_join;  /* it may make its stream wait for another's free */
    uint64_t start; /* of the stretch that was found */
    size_t lacking; /* on the device, when it last ran out */
} request;

static bool is_in_order(const request *wanted, ob_point freed_at)
{
    return freed_at.trail == wanted->stream->trail || ob_point_is_passed(freed_at) ||
           (wanted->arena->follows_events && ob_point_precedes(freed_at, wanted->stream));
}

static bool is_usable(const request *wanted, const ob_extent *extent)
{
    if (is_in_order(wanted, extent->freed_at))
        return true;
    if (wanted->arena->is_opportunistic)
        ob_point_watch(wanted->thread, extent->freed_at);
    return wanted->may_join && ob_point_can_be_joined(extent->freed_at);
}

/* Looks between two offsets for room in chunks that are all in state `least` or above. */
static bool fits_between(request *wanted, uint64_t start, uint64_t end, ob_chunk_state least)
{
    for (uint64_t chunk = start / OB_CHUNK_SIZE; start + wanted->size <= end; chunk++) {
        if (chunk * OB_CHUNK_SIZE >= start + wanted->size) {
            wanted->start = start;
            return true;
        }
        if (wanted->arena->chunks[chunk] < least)
            start = (chunk + 1) * OB_CHUNK_SIZE;
    }
    return false;
}

static bool find(request *wanted, ob_chunk_state least)
{
    const ob_extents *free = &wanted->arena->free;
    uint64_t start = 0, end = 0; /* of usable extents that touch */
    for (const ob_extent *each = free->all; each < free->all + free->count; each++) {
        if (!is_usable(wanted, each))
            continue;
        if (each->start != end)
            start = each->start;
        end = each->end;
        if (fits_between(wanted, start, end, least))
            return true;
    }
    return false;
}

static bool find_mapped(request *wanted)
{
    return find(wanted, OB_CHUNK_RESERVED) ||
           (wanted->arena->counts[OB_CHUNK_SPARE] > 0 && find(wanted, OB_CHUNK_SPARE));
}

/* Puts the stream after the frees of the stretch that was found. `*is_clear` says that they have all been passed. */
static CUresult follow_frees(const request *wanted, bool *is_clear)
{
    const ob_extents *free = &wanted->arena->free;
    CUresult result = CUDA_SUCCESS;
    *is_clear = true;
    for (const ob_extent *each = ob_extents_from(free, wanted->start);
         result == CUDA_SUCCESS && each < free->all + free->count && each->start < wanted->start + wanted->size;
         each++) {
        if (ob_point_is_passed(each->freed_at))
            continue;
        *is_clear = false;
        if (!is_in_order(wanted, each->freed_at))
            result = ob_point_join(wanted->thread, each->freed_at, wanted->stream);
        else if (each->freed_at.trail != wanted->stream->trail)
            result = ob_trail_join_implicit_work(wanted->thread, wanted->stream);
    }
    return result;
}

/* At a pool's limit, a driver moves free pages to the stretch that was found. Here other chunks take their place. */
static bool stays_within_limit(const request *wanted)
{
    ob_arena *arena = wanted->arena;
    if (arena->limit == arena->chunk_count)
        return true;
    uint32_t first = (uint32_t)(wanted->start / OB_CHUNK_SIZE), after = ob_chunk_after(wanted->start + wanted->size);
    uint32_t total = arena->counts[OB_CHUNK_RESERVED], next = 0;
    for (uint32_t chunk = first; chunk < after; chunk++)
        total += arena->chunks[chunk] != OB_CHUNK_RESERVED;
    uint64_t end = 0; /* of usable extents that touch */
    for (const ob_extent *each = arena->free.all; total > arena->limit && each < arena->free.all + arena->free.count;
         each++) {
        if (!is_usable(wanted, each))
            continue;
        if (each->start != end)
            next = ob_chunk_after(each->start);
        for (end = each->end; total > arena->limit && next < end / OB_CHUNK_SIZE; next++) {
            if (arena->chunks[next] == OB_CHUNK_RESERVED && (next < first || next >= after)) {
                ob_arena_unreserve(wanted->thread, arena, next);
                total--;
            }
        }
    }
    return total <= arena->limit;
}

static CUresult take(request *wanted)
{
    if (!stays_within_limit(wanted))
        return CUDA_ERROR_OUT_OF_MEMORY;
    ob_arena *arena = wanted->arena;
    uint64_t start = wanted->start, end = start + wanted->size;
    bool is_clear;
    CUresult result = follow_frees(wanted, &is_clear);
    if (result != CUDA_SUCCESS || !ob_extents_take(&arena->free, start, end))
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_OUT_OF_MEMORY;
    ob_point in_use_until = is_clear ? (ob_point){0} : ob_trail_end(wanted->stream->trail);
    if ((result = ob_arena_reserve(wanted->thread, arena, start, end, &wanted->lacking)) != CUDA_SUCCESS)
        ob_extents_give(&arena->free, start, end, in_use_until);
    return result;
}

static CUresult take_or_grow(request *wanted)
{
    wanted->lacking = 0;
    return find_mapped(wanted) || find(wanted, OB_CHUNK_ABSENT) ? take(wanted) : CUDA_ERROR_OUT_OF_MEMORY;
}

/* What an extent has of mapped chunks, apart from those that the request would use where they are. */
static uint64_t movable_size(const request *wanted, const ob_arena *arena, const ob_extent *extent)
{
    uint64_t size = 0;
    for (uint64_t at = extent->start, next; at < extent->end; at = next) {
        next = ob_min(ob_align_up(at + 1, OB_CHUNK_SIZE), extent->end);
        if (arena->chunks[at / OB_CHUNK_SIZE] != OB_CHUNK_ABSENT &&
            (arena != wanted->arena || at - wanted->start >= wanted->size))
            size += next - at;
    }
    return size;
}

/* The first free on the device that is not known to have happened and that the request may count on, in work from
 * `from` to `until`. `*pending` becomes the movable size of all such. */
static ob_point find_pending(const request *wanted, uint64_t from, uint64_t until, uint64_t *pending)
{
    ob_point first = {0};
    *pending = 0;
    for (const ob_arena *arena = ob_arenas_first(); arena != NULL; arena = arena->next) {
        for (size_t i = 0; arena->device == wanted->arena->device && i < arena->free.count; i++) {
            const ob_extent *each = &arena->free.all[i];
            ob_point point = each->freed_at;
            if (ob_point_is_passed(point) || point.work < from || point.work > until ||
                !(wanted->arena->adds_dependencies || is_in_order(wanted, point)))
                continue;
            *pending += movable_size(wanted, arena, each);
            if (first.trail == NULL || point.work < first.work)
                first = point;
        }
    }
    return first;
}

/* A driver may know of frees that we do not, or have left other gaps. So the last resort is to wait until their chunks
 * can go back, unless the program itself may be holding up a stream. */
static bool await_frees(const request *wanted)
{
    uint64_t until = ob_stream_latest_work(), pending;
    ob_point point = find_pending(wanted, 0, until, &pending);
    if (ob_model_of(wanted->thread)->host_functions_pending > 0 || wanted->lacking == 0 ||
        pending + OB_CHUNK_SIZE <= wanted->lacking || pending == 0)
        return false;
    for (; point.trail != NULL; point = find_pending(wanted, point.work + 1, until, &pending))
        ob_point_await(wanted->thread, point);
    return true;
}

/* In the driver's order: more memory, then a wait of one stream for another. */
static CUresult take_slowly(request *wanted)
{
    ob_arena *arena = wanted->arena;
    arena->calls++;
    ob_lock_also(&arena->change);
    CUresult result = wanted->stream->trail != NULL ? take_or_grow(wanted) : CUDA_ERROR_INVALID_HANDLE;
    if (result == CUDA_ERROR_OUT_OF_MEMORY && wanted->stream->trail != NULL && arena->adds_dependencies) {
        wanted->may_join = true;
        if (find_mapped(wanted) || (wanted->lacking == 0 && find(wanted, OB_CHUNK_ABSENT)))
            result = take(wanted);
        wanted->may_join = false;
    }
    if (result == CUDA_ERROR_OUT_OF_MEMORY && await_frees(wanted) && wanted->stream->trail != NULL)
        result = take_or_grow(wanted);
    pthread_mutex_unlock(&arena->change);
    arena->calls--;
    ob_arena_note_surplus(arena);
    return arena->base == 0 ? ob_window_explain(arena->session, result) : result;
}

static void put_back(ob_arena *arena, CUdeviceptr address, size_t size, ob_point freed_at)
{
    uint64_t start = address - arena->base;
    ob_extents_give(&arena->free, start, start + ob_align_up(size, ALIGNMENT), freed_at);
    ob_arena_note_surplus(arena);
}

CUresult ob_carve(ob_thread *thread, ob_arena *arena, size_t size, ob_stream *stream, CUdeviceptr *address)
{
    *address = 0;
    ob_trail *trail = size <= (size_t)arena->limit * OB_CHUNK_SIZE ? ob_trail_hold(ob_trail_of(stream)) : NULL;
    if (trail == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    request wanted = {thread, arena, stream, .size = ob_align_up(size, ALIGNMENT)};
    bool is_at_hand = arena->limit == arena->chunk_count ? find_mapped(&wanted) : find(&wanted, OB_CHUNK_RESERVED);
    CUresult result = is_at_hand ? take(&wanted) : take_slowly(&wanted);
    CUdeviceptr base = arena->base + wanted.start;
    ob_range *range;
    if (result == CUDA_SUCCESS &&
        (result = ob_range_add_device(thread, base, size, OB_RANGE_DEVICE, NULL, NULL, &range)) != CUDA_SUCCESS)
        put_back(arena, base, size, ob_trail_end(trail));
    if (result != CUDA_SUCCESS) {
        ob_trail_drop(trail);
        return result;
    }
    range->device = arena->device;
    range->arena = arena;
    range->trail = trail;
    arena->used += size;
    arena->most_used = ob_max(arena->most_used, arena->used);
    *address = base;
    return CUDA_SUCCESS;
}

static void free_at_end_of(ob_range *range, ob_trail *trail)
{
    range->arena->used -= range->size;
    put_back(range->arena, range->base, range->size, ob_trail_end(trail));
    ob_trail_drop(range->trail);
    ob_range_remove(range);
}

CUresult ob_carved_free(ob_thread *thread, ob_range *range, ob_stream *stream)
{
    CUresult result =
        ob_trail_of(stream) != NULL ? ob_trail_join_implicit_work(thread, stream) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result != CUDA_SUCCESS)
        return result;
    /* The stream that allocated it will want it again, and the program may never wait for this one. */
    if (stream->trail != range->trail && range->arena->is_opportunistic)
        ob_trail_watch_end(thread, stream);
    free_at_end_of(range, stream->trail);
    return CUDA_SUCCESS;
}

/* It is for the program to wait for its work first. Many do not, so the allocation's own stream is respected. */
CUresult ob_carved_free_now(ob_thread *thread, CUdeviceptr address)
{
    ob_context *context;
    uint64_t serial = ob_memory_serial(address);
    bool has_faulted = ob_context_resolve(thread, NULL, &context) == CUDA_SUCCESS && context->fault != CUDA_SUCCESS;
    if (serial == 0 || has_faulted || ob_capture_is_any_active()) {
        CUresult result = ob_submit_cuMemFree_v2(thread, OB_WAIT, ob_address_of_nothing(thread));
        if (result != CUDA_ERROR_INVALID_VALUE) /* which shows that nothing but the address was wrong */
            return result;
    }
    ob_range *range = ob_memory_with_serial(address, serial);
    if (range == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    ob_arena *arena = range->arena;
    free_at_end_of(range, range->trail);
    ob_arena_release(thread, arena);
    return CUDA_SUCCESS;
}

bool ob_carved_attribute(const ob_range *range, CUpointer_attribute attribute, uint64_t *value)
{
    if (range == NULL || range->arena == NULL)
        return false;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
        *value = range->sync_memops;
        return true;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        *value = BUFFER_IDS + range->serial;
        return true;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *value = range->base;
        return true;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *value = range->size;
        return true;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        *value = range->arena->pool;
        return true;
    default:
        return false;
    }
}
