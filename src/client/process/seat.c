#include "client/process/seat.h"

#include "client/memory/mirror.h"
#include "client/model/event.h"
#include "client/session/entry.h"
#include "client/session/session.h"
#include "client/session/window.h"
#include "client/transfer/copy.h"
#include "job/servers.h"

bool ob_seat_is_taken;

static CUresult pin(uint64_t address, size_t size)
{
    ob_lock();
    bool pinned = ob_range_at(address) != NULL || ob_range_add(address, size, OB_RANGE_REGISTERED, NULL, NULL) != NULL;
    ob_unlock();
    return pinned ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static bool may_copy(uint64_t address, size_t size)
{
    ob_place place;
    ob_lock();
    CUresult result = ob_place_find(address, size, &place);
    ob_unlock();
    return result == CUDA_SUCCESS;
}

static CUresult peek(CUevent event)
{
    ob_thread *thread = ob_enter(OB_OP_cuEventQuery);
    if (thread == NULL)
        return ob_entry_refusal();
    thread->uncounted_calls--;
    ob_lock();
    CUresult result = ob_event_peek(thread, event);
    ob_unlock();
    thread->target = NULL;
    return ob_the_session.ready ? result : ob_entry_refusal();
}

static void fail(CUresult failure)
{
    ob_failure_announce(NULL, failure);
}

OB_EXPORT const ob_seat *outboard_take_seat(size_t server)
{
    static const ob_seat seat = {
        pin, may_copy, peek, ob_mirror_publish, fail, ob_window_has_claimed, outboard_store_copy};
    ob_seat_is_taken = true;
    ob_servers_choose(server);
    return ob_window_take((ob_window){OB_FIRST_WINDOW + server * OB_WINDOW_SIZE, OB_WINDOW_SIZE}) ? &seat : NULL;
}
