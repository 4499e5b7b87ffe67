#include "server/quota/headroom.h"

#include <unistd.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "server/core/outbox.h"
#include "server/core/worker_config.h"
#include "server/quota/books.h"

#define MOST (4096 * OB_MIB)
#define LARGEST_PIECE (256 * OB_MIB)
#define RESTRAINT (5 * OB_SECOND) /* after a recall */
#define DRAW_PATIENCE (60 * OB_SECOND)
#define SOONEST_PARKING (10 * OB_SECOND) /* or the client would wake the session to give its headroom back */

enum { SHARE = 16, RETRY_MICROSECONDS = 100000 };

typedef struct piece {
    CUmemGenericAllocationHandle handle;
    uint64_t size;
} piece;

_Thread_local bool ob_is_drawing;

/* What is promised is in the account. The pieces hold that, and less than one piece more. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_buffer pieces[OB_MAX_GPUS];
static _Atomic uint64_t held[OB_MAX_GPUS];
static _Atomic int64_t restrained_until;

uint64_t ob_headroom_held(CUdevice device)
{
    return held[device];
}

static void hold(CUdevice device, uint64_t size)
{
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
    for (piece *added; held[device] < size && (added = (piece *)ob_buffer_extend(&pieces[device], sizeof *added));) {
        added->size = ob_min(size - held[device], LARGEST_PIECE);
        if (ob_unmetered.cuMemCreate(&added->handle, added->size, &properties, 0) != CUDA_SUCCESS) {
            pieces[device].size -= sizeof *added;
            return;
        }
        held[device] += added->size;
    }
}

static void let_go_above(CUdevice device, uint64_t size)
{
    for (ob_buffer *list = &pieces[device]; list->size > 0; list->size -= sizeof(piece)) {
        const piece *last = (const piece *)(list->bytes + list->size) - 1;
        if (held[device] - last->size < size)
            return;
        ob_unmetered.cuMemRelease(last->handle);
        held[device] -= last->size;
    }
}

static void lower(CUdevice device, uint64_t size)
{
    let_go_above(device, ob_own_account->headroom[device] - size);
    OB_BOOKS_LOCKED();
    ob_books_subtract(device, size);
    ob_own_account->headroom[device] -= size;
}

bool ob_headroom_is_welcome(void)
{
    int64_t park_after = ob_worker_config_get()->park_after;
    return ob_own_account->recalled_at == 0 && ob_now() >= restrained_until &&
           (park_after <= 0 || park_after >= SOONEST_PARKING);
}

static uint64_t raise_to(CUdevice device, uint64_t most)
{
    uint64_t before = ob_own_account->headroom[device], more = most - ob_min(most, before);
    pthread_mutex_lock(&ob_books_lock);
    bool is_counted = more > 0 && ob_books_take(device, more);
    pthread_mutex_unlock(&ob_books_lock);
    if (!is_counted)
        return 0;
    ob_own_account->headroom[device] = most;
    hold(device, most);
    if (held[device] >= most)
        return more;
    lower(device, more);
    return 0;
}

uint64_t ob_headroom_allowance(CUdevice device)
{
    CUdevice current;
    size_t available, total;
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    bool is_known = ob_driver.cuCtxGetDevice(&current) == CUDA_SUCCESS && current == device &&
                    ob_books_has_device(device) && ob_driver.cuMemGetInfo_v2(&available, &total) == CUDA_SUCCESS;
    ob_driver_restore_mode(mode);
    return is_known ? available / SHARE : 0;
}

ob_headroom_grant ob_headroom_add(CUdevice device, uint64_t wanted)
{
    ob_headroom_grant grant = {.allowance = ob_headroom_allowance(device)};
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    if (grant.allowance > 0 && ob_headroom_is_welcome()) {
        ob_room_begin_allocating(); /* first: an exchange has the lock while it keeps allocators waiting */
        if (pthread_mutex_trylock(&lock) == 0) {
            uint64_t most = ob_own_account->headroom[device] + ob_min(wanted, MOST);
            grant.granted = raise_to(device, ob_min(ob_min(most, grant.allowance), MOST) / OB_GRANULE * OB_GRANULE);
            pthread_mutex_unlock(&lock);
        }
        ob_room_end_allocating();
    }
    ob_driver_restore_mode(mode);
    return grant;
}

bool ob_headroom_promise(CUdevice device, uint64_t size)
{
    ob_room_begin_allocating();
    pthread_mutex_lock(&lock);
    bool is_held = size <= MOST && raise_to(device, size) == size;
    pthread_mutex_unlock(&lock);
    ob_room_end_allocating();
    return is_held;
}

static bool is_promised(CUdevice device, uint64_t size)
{
    return ob_books_has_device(device) && size % OB_GRANULE == 0 && size <= ob_own_account->headroom[device];
}

/* The device is full. No worker allocates between the pieces' release and the call that takes their memory. */
static CUresult exchange(CUdevice device, uint64_t size, CUresult (*allocate)(void *), void *argument)
{
    ob_room_begin_exchange();
    let_go_above(device, 0);
    CUresult result = allocate(argument);
    hold(device, ob_own_account->headroom[device] - (result == CUDA_SUCCESS ? size : 0));
    ob_room_end_exchange();
    return result;
}

static CUresult draw(CUdevice device, uint64_t size, CUresult (*allocate)(void *), void *argument)
{
    CUresult result = allocate(argument);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        result = exchange(device, size, allocate, argument);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        ob_room_tell_user("a process outside the server has taken GPU memory that was promised to this program; "
                          "waiting for room");
    for (int64_t since = ob_now(); result == CUDA_ERROR_OUT_OF_MEMORY && ob_now() - since < DRAW_PATIENCE;) {
        usleep(RETRY_MICROSECONDS);
        result = exchange(device, size, allocate, argument);
    }
    return result;
}

CUresult ob_headroom_draw(CUdevice device, uint64_t size, CUresult (*allocate)(void *), void *argument)
{
    CUresult result = CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    if (is_promised(device, size)) {
        ob_is_drawing = true;
        result = draw(device, size, allocate, argument);
        ob_is_drawing = false;
        lower(device, size);
    }
    pthread_mutex_unlock(&lock);
    return result;
}

CUresult ob_serve_obHeadroomReturn(CUdevice device, uint64_t size)
{
    pthread_mutex_lock(&lock);
    bool is_valid = is_promised(device, size);
    if (is_valid)
        lower(device, size);
    pthread_mutex_unlock(&lock);
    return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

void ob_headroom_pass_on_recall(void)
{
    if (ob_own_account->recalled_at == 0 || ob_own_account->cut_at != 0)
        return;
    restrained_until = ob_now() + RESTRAINT;
    if (ob_account_headroom(ob_own_account) > 0 || ob_own_account->spares > 0 || ob_own_account->spare_chunks > 0)
        ob_outbox_send_express((ob_notice){.type = OB_NOTICE_RECALL}, NULL);
    else
        ob_own_account->recalled_at = 0;
}
