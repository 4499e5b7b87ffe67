/* Every step of every piece is queued at the call. So whatever a stream waits for was queued before it, and no cycle
 * can form, however the servers' queues fill up. */
#include "client/several/relay.h"

#include <pthread.h>
#include <sys/mman.h>

#include "client/model/ranges.h"
#include "client/several/side_streams.h"
#include "client/several/watch.h"

enum { PIECE = 4 << 20, SLOTS = 256, SLOTS_KEPT = 16 };

#define STAGING (OB_FIRST_WINDOW + OB_STAGING_OFFSET)
#define STAGING_SIZE ((size_t)SLOTS * PIECE)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t freed = PTHREAD_COND_INITIALIZER;
static unsigned users[SLOTS];

static uint64_t address_of(const unsigned *slot)
{
    return STAGING + (uint64_t)(slot - users) * PIECE;
}

/* The lowest free one, so that little memory is ever touched. Both servers must let go of it. */
static unsigned *take_slot(void)
{
    pthread_mutex_lock(&lock);
    size_t i = 0;
    while (users[i] != 0)
        if ((i = (i + 1) % SLOTS) == 0)
            pthread_cond_wait(&freed, &lock);
    users[i] = 2;
    pthread_mutex_unlock(&lock);
    return &users[i];
}

static void let_go_of_slot(void *argument, ob_session *session, CUresult outcome)
{
    (void)session;
    (void)outcome;
    unsigned *slot = argument;
    pthread_mutex_lock(&lock);
    if (--*slot == 0 && slot - users >= SLOTS_KEPT)
        madvise(ob_pointer_to(address_of(slot)), PIECE, MADV_FREE);
    pthread_cond_broadcast(&freed);
    pthread_mutex_unlock(&lock);
}

static bool may_copy(uint64_t address, size_t size)
{
    ob_lock();
    const ob_range *range = ob_range_at(address);
    bool fits =
        range == NULL || range->kind == OB_RANGE_PART || range->context == NULL || ob_range_holds(range, address, size);
    ob_unlock();
    return fits;
}

static bool prepare_end(const ob_box *box, ob_box_end *end)
{
    end->context = NULL;
    if (end->type == CU_MEMORYTYPE_ARRAY)
        return true;
    ob_box_specify(box, end);
    size_t span = ob_box_span(box, end);
    return span < OB_WIRE_TOO_LARGE && !(end->pitch != 0 && end->pitch < box->width && span > box->width) &&
           may_copy(ob_box_start(end), span);
}

/* Copies treat it as pinned memory. */
static bool map_staging(void)
{
    ob_lock();
    bool is_mapped = ob_range_at(STAGING) != NULL ||
                     (ob_window_map(STAGING, STAGING_SIZE) &&
                      ob_range_add(ob_this_thread, STAGING, STAGING_SIZE, OB_RANGE_REGISTERED, NULL, NULL) != NULL);
    ob_unlock();
    return is_mapped;
}

static CUresult move(const ob_box *piece, ob_queue queue)
{
    if (piece->height == 1 && piece->to.type != CU_MEMORYTYPE_ARRAY && piece->from.type != CU_MEMORYTYPE_ARRAY)
        return OB_IN_QUEUE(
            queue, cuMemcpyAsync(ob_box_start(&piece->to), ob_box_start(&piece->from), piece->width, queue.stream));
    return OB_IN_QUEUE(queue, cuMemcpy3DAsync_v2(&piece->plain, queue.stream));
}

static CUresult relay_piece(const ob_box *piece, ob_queue down, ob_queue up)
{
    unsigned *slot = take_slot();
    ob_box download = *piece, upload = *piece;
    download.to = upload.from = (ob_box_end){
        .type = CU_MEMORYTYPE_HOST, .host = address_of(slot), .pitch = piece->width, .height = piece->height};
    CUresult result = move(&download, down);
    if (result == CUDA_SUCCESS)
        result = ob_queue_order(up, down);
    if (result == CUDA_SUCCESS)
        result = move(&upload, up);
    CUresult watched = ob_watch(down, let_go_of_slot, slot);
    result = result != CUDA_SUCCESS ? result : watched;
    watched = ob_watch(up, let_go_of_slot, slot);
    return result != CUDA_SUCCESS ? result : watched;
}

static ob_box_end shifted(ob_box_end end, size_t x, size_t y, size_t z)
{
    end.x += x;
    end.y += y;
    end.z += z;
    return end;
}

/* A piece is some rows of one layer, or part of one row. */
static CUresult relay_pieces(const ob_box *box, ob_queue down, ob_queue up)
{
    size_t rows = ob_max(PIECE / box->width, 1);
    CUresult result = CUDA_SUCCESS;
    for (size_t z = 0; result == CUDA_SUCCESS && z < box->depth; z++)
        for (size_t y = 0; result == CUDA_SUCCESS && y < box->height; y += rows)
            for (size_t x = 0; result == CUDA_SUCCESS && x < box->width; x += PIECE)
                result = relay_piece(&(ob_box){{shifted(box->from, x, y, z), shifted(box->to, x, y, z),
                                                ob_min(box->width - x, PIECE), ob_min(box->height - y, rows), 1}},
                                     down, up);
    return result;
}

static CUdeviceptr memory_of(const ob_box_end *end)
{
    return end->type != CU_MEMORYTYPE_ARRAY ? ob_box_base(end) : 0;
}

static CUresult relay_from(const ob_box *box, ob_queue down, ob_queue queue)
{
    ob_session *session = ob_session_holding(&box->to);
    if (session == ob_session_of(queue.context))
        return relay_pieces(box, down, queue);
    ob_detour detour = {.main = queue}; /* which follows `queue` already, by waiting for each piece */
    CUresult result = ob_side_stream_take(queue, session, memory_of(&box->to), &detour.side);
    return result == CUDA_SUCCESS ? ob_detour_end(&detour, relay_pieces(box, down, detour.side)) : result;
}

CUresult ob_relay(ob_box box, ob_queue queue)
{
    if (!prepare_end(&box, &box.to) || !prepare_end(&box, &box.from))
        return CUDA_ERROR_INVALID_VALUE;
    if (!map_staging())
        return CUDA_ERROR_OUT_OF_MEMORY;
    ob_session *session = ob_session_holding(&box.from);
    if (session == ob_session_of(queue.context))
        return relay_from(&box, queue, queue);
    ob_detour source;
    CUresult result = ob_detour_begin_on(&source, queue, session, memory_of(&box.from));
    if (result != CUDA_SUCCESS)
        return result;
    result = relay_from(&box, source.side, queue);
    ob_side_stream_return(queue, source.side);
    return result;
}
