#include "server/worker/upkeep.h"

#include <pthread.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/quantity.h"
#include "base/thread.h"
#include "server/core/room.h"
#include "server/core/window.h"
#include "server/core/worker_config.h"
#include "server/progress/park.h"
#include "server/progress/progress.h"
#include "server/quota/headroom.h"
#include "server/quota/quota.h"
#include "server/worker/dispatch.h"
#include "server/worker/executor.h"

#define SHORTEST_TICK (10 * OB_MILLISECOND)
#define QUIET_PATIENCE (10 * OB_SECOND)

/* Parking and waking take about a second a GiB, which a short stop in a debugger should not cost. */
#define CUT_BEFORE_PARKING (60 * OB_SECOND)

enum { ROOM_POLL_MICROSECONDS = 250000 };

/* The receiving thread sets the first and then reads the second; this thread does the reverse. So no message can slip
 * past a gate that is closing. */
static OB_CACHE_ALIGNED _Atomic bool is_in_message;
static _Atomic bool is_gate_closed;
static ob_doorbell knocked, opened;

static _Atomic bool is_park_asked; /* by an executor, which waits for `park_answer` */
static CUresult park_answer;
static ob_doorbell answered;

static bool is_open(void *unused)
{
    (void)unused;
    return !is_gate_closed;
}

static void await_place(void)
{
    usleep(3 * ROOM_POLL_MICROSECONDS); /* the supervisor may have one, and not have looked yet */
    if (ob_own_account->has_no_slot)
        ob_room_tell_user("the key %s reached its limit of sessions while this one was cut off. Waiting for another "
                          "program to end; nothing is lost",
                          ob_worker_config_get()->key_name);
    while (ob_own_account->has_no_slot)
        usleep(ROOM_POLL_MICROSECONDS);
}

void ob_upkeep_begin_message(size_t size)
{
    if (ob_unlikely(atomic_load_explicit(&ob_own_account->has_no_slot, memory_order_relaxed)))
        await_place();
    is_in_message = true;
    ob_account_add(&ob_own_account->received, size);
    if (ob_unlikely(is_gate_closed)) {
        ob_doorbell_ring(&knocked);
        ob_doorbell_sleep(&opened, is_open, NULL, -1);
    }
}

void ob_upkeep_end_message(void)
{
    atomic_store_explicit(&is_in_message, false, memory_order_release);
}

/* In the order in which work passes along, so that none is missed on its way. */
static bool is_quiet_but_for(size_t executors)
{
    return !is_in_message && ob_own_account->mobility != OB_MOVING && ob_dispatch_is_idle() &&
           ob_executors_busy() <= executors && ob_progress_is_idle();
}

static bool is_quiet(void)
{
    return is_quiet_but_for(0);
}

static bool is_wanted(void *unused)
{
    (void)unused;
    return (is_gate_closed && is_in_message) || is_park_asked;
}

static void open_gate(void)
{
    is_gate_closed = false;
    ob_doorbell_ring(&opened);
}

static CUresult park_for_executor(void)
{
    for (int64_t started = ob_now(); ob_now() - started < QUIET_PATIENCE; usleep(1000)) {
        is_gate_closed = true;
        bool is_alone = is_quiet_but_for(1);
        if (is_alone && ob_park_try())
            return CUDA_SUCCESS;
        open_gate();
        if (is_alone)
            return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_ERROR_NOT_READY;
}

static void answer_executor(void)
{
    park_answer = park_for_executor();
    is_park_asked = false;
    ob_doorbell_ring(&answered);
    while (is_gate_closed && ob_executors_busy() > 0) /* it would pass for a reason to wake */
        usleep(100);
}

static bool is_answered(void *unused)
{
    (void)unused;
    return !is_park_asked;
}

CUresult ob_upkeep_park_now(void)
{
    static pthread_mutex_t asking = PTHREAD_MUTEX_INITIALIZER;
    if (pthread_mutex_trylock(&asking) != 0)
        return CUDA_ERROR_NOT_READY;
    is_park_asked = true;
    ob_doorbell_ring(&knocked);
    ob_doorbell_sleep(&answered, is_answered, NULL, -1);
    CUresult result = park_answer;
    pthread_mutex_unlock(&asking);
    return result;
}

static int64_t shorter(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static int64_t later(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

/* It has been cut for long, or another session lacks its memory, since `tried_at`. */
static bool should_give_way(const ob_worker_config *config, int64_t tried_at)
{
    int64_t cut_at = ob_own_account->cut_at, since = later(cut_at, tried_at);
    return cut_at != 0 &&
           (ob_own_account->wanted_at > since || ob_now() - since >= shorter(CUT_BEFORE_PARKING, config->grace / 4));
}

static bool has_idled(const ob_worker_config *config, int64_t tried_at)
{
    return config->park_after > 0 && ob_now() - later(ob_own_account->active_at, tried_at) >= config->park_after;
}

/* `seen` is how much had been received when the session was found idle. */
static bool try_to_park(uint64_t seen)
{
    is_gate_closed = true;
    bool is_parked = is_quiet() && ob_own_account->received == seen && ob_park_try();
    if (!is_parked)
        open_gate();
    return is_parked;
}

static void give_way(const ob_worker_config *config, bool is_active, uint64_t seen)
{
    ob_own_account->stayed_at = 0;
    if (!is_active && !config->never_parks && try_to_park(seen))
        ob_own_account->is_set_aside = true;
    else if (ob_own_account->memory > 0)
        ob_own_account->stayed_at = ob_now();
}

/* False while it stays parked. */
static bool tend_parked(const ob_worker_config *config)
{
    if (should_give_way(config, 0))
        ob_own_account->is_set_aside = true;
    if (is_quiet())
        return false;
    if (ob_own_account->cut_at != 0 || !ob_park_wake()) {
        usleep(ROOM_POLL_MICROSECONDS);
        return false;
    }
    open_gate();
    return true;
}

static void warn_of_drain(void)
{
    static bool has_warned;
    if (has_warned || ob_own_account->stops_at == 0 || ob_own_account->cut_at != 0 ||
        (ob_own_account->mobility != OB_NO_STANDBY && ob_own_account->moves_failed == 0))
        return;
    has_warned = true;
    ob_room_tell_user("the server is stopping, and will end this session in %s; save your work",
                      ob_format_duration(later(ob_own_account->stops_at - ob_now(), 0)).text);
}

static void *keep_up(void *unused)
{
    const ob_worker_config *config = ob_worker_config_get();
    int64_t soonest = config->park_after > 0 ? shorter(config->park_after, config->grace / 2) : config->grace / 2;
    int64_t tick = shorter(soonest / 4 + SHORTEST_TICK, OB_SECOND);
    uint64_t seen = 0;
    bool was_active = false, was_cut = false;
    for (int64_t tried_at = 0;;) {
        ob_doorbell_sleep(&knocked, is_wanted, unused, tick);
        warn_of_drain();
        ob_headroom_pass_on_recall();
        if (is_park_asked)
            answer_executor();
        if (is_gate_closed && !tend_parked(config))
            continue;
        bool is_active = !is_quiet() || ob_own_account->received != seen, is_cut = ob_own_account->cut_at != 0;
        seen = ob_own_account->received;
        if (is_active)
            ob_own_account->active_at = ob_now();
        if (is_active || was_active || (is_cut && !was_cut))
            ob_quota_survey(is_cut && !was_cut); /* the supervisor must know what ending it would free */
        was_active = is_active;
        was_cut = is_cut;
        if (should_give_way(config, tried_at)) {
            give_way(config, is_active, seen);
            tried_at = ob_now();
        } else if (!is_active && has_idled(config, tried_at)) {
            try_to_park(seen);
            tried_at = ob_now();
        }
    }
    return NULL;
}

bool ob_upkeep_start(void)
{
    ob_window_allow_overflow();
    ob_quota_install();
    ob_park_prepare();
    return ob_thread_start("ob-upkeep", keep_up, NULL);
}
