#include "client/model/headroom.h"

#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"
#include "client/model/arena.h"
#include "client/model/device.h"
#include "client/model/spares.h"
#include "generated/client_calls.h"

#define LEAST ((size_t)32 << 20)

enum { GROWTH = 4, CHECK_MICROSECONDS = 100000 };

static uint64_t returns;
static _Thread_local uint64_t returns_seen;

static void note_demand(CUdevice device, size_t size)
{
    ob_device *record = &ob_devices[device];
    int64_t now = ob_now();
    record->headroom.demand = size + (now - record->headroom.last_used < OB_AHEAD_LIFE ? record->headroom.demand : 0);
    record->headroom.last_used = now;
    ob_device_note_taken(device, size);
}

bool ob_headroom_take(CUdevice device, size_t size)
{
    if (size > ob_devices[device].headroom.size)
        return false;
    ob_devices[device].headroom.size -= size;
    note_demand(device, size);
    return true;
}

uint64_t ob_headroom_wish(CUdevice device)
{
    const ob_device *record = &ob_devices[device];
    uint64_t target =
        LEAST + (ob_now() - record->headroom.last_used < OB_AHEAD_LIFE ? GROWTH * record->headroom.demand : 0);
    return target - ob_min(target, record->headroom.size);
}

bool ob_headroom_is_little(CUdevice device, size_t size)
{
    return size <= ob_devices[device].headroom.allowance;
}

static void lower_to(ob_thread *thread, CUdevice device, uint64_t size)
{
    uint64_t *held = &ob_devices[device].headroom.size;
    if (*held <= size)
        return;
    ob_submit_obHeadroomReturn(thread, OB_POST, device, *held - size);
    *held = size;
    returns++;
}

/* Of the devices that were last used by then. Returns whether any headroom is left. */
static bool give_back(ob_thread *thread, int64_t used_by)
{
    bool is_left = false;
    for (CUdevice device = 0; device < ob_device_count; device++) {
        if (ob_devices[device].session != thread->session)
            continue;
        if (ob_devices[device].headroom.last_used <= used_by)
            lower_to(thread, device, 0);
        is_left |= ob_devices[device].headroom.size > 0;
    }
    return is_left;
}

bool ob_headroom_give_back(ob_thread *thread)
{
    give_back(thread, INT64_MAX);
    bool has_returned = returns_seen != returns;
    returns_seen = returns;
    return has_returned;
}

static void *keep_watch(void *argument)
{
    ob_session *session = argument;
    ob_thread *thread = ob_thread_adopt();
    if (thread != NULL)
        thread->session = session;
    for (bool goes_on = true; goes_on;) {
        usleep(CHECK_MICROSECONDS);
        ob_lock();
        goes_on = thread != NULL && !ob_session_has_ended(session);
        if (goes_on) {
            bool is_recalled = atomic_exchange(&session->model->headroom.is_recalled, false);
            if (is_recalled) {
                ob_arenas_give_back_spare(thread);
                ob_spares_recall(thread);
            }
            goes_on = give_back(thread, is_recalled ? INT64_MAX : ob_now() - OB_AHEAD_LIFE);
            goes_on |= ob_spares_give_back_stale(thread);
            goes_on |= ob_arenas_give_back_stale(thread);
        }
        session->model->headroom.keeper_runs = goes_on;
        ob_unlock();
    }
    return NULL;
}

bool ob_headroom_keep_watch(const ob_thread *thread)
{
    ob_model *model = ob_model_of(thread);
    if (!model->headroom.keeper_runs) {
        model->headroom.is_recalled = false;
        model->headroom.keeper_runs = ob_thread_start("ob-headroom", keep_watch, thread->session);
    }
    return model->headroom.keeper_runs;
}

void ob_headroom_note_allowance(ob_thread *thread, CUdevice device, uint64_t allowance)
{
    ob_devices[device].headroom.allowance = allowance;
    lower_to(thread, device, allowance / OB_GRANULE * OB_GRANULE);
}

void ob_headroom_note_grant(ob_thread *thread, CUdevice device, size_t size, ob_headroom_grant grant)
{
    note_demand(device, size);
    ob_devices[device].headroom.size += grant.granted;
    ob_headroom_note_allowance(thread, device, grant.allowance);
    if (grant.granted > 0 && !ob_headroom_keep_watch(thread))
        lower_to(thread, device, 0);
}

ob_status ob_headroom_receive_recall(ob_session *session, const ob_notice *notice)
{
    session->model->headroom.is_recalled = true;
    return notice->size == 0 ? OB_OK : OB_INVALID;
}
