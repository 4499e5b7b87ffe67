#include "client/session/interrupt.h"

#include <signal.h>

#include "base/clock.h"
#include "base/quantity.h"
#include "client/session/failure.h"
#include "client/session/parcel.h"
#include "client/session/tickets.h"
#include "client/session/transfer_progress.h"

#define LOOK_INTERVAL (50 * OB_MILLISECOND)

/* A launcher may pass on a signal that the terminal has also sent to the whole group. */
#define SAME_PRESS (100 * OB_MILLISECOND)

enum { FEWEST_WATCHED_BYTES = 1 << 20 };

uint64_t ob_abandonments;

static _Atomic int64_t first_press, last_press;

/* The program's handler; one of the two. */
static void (*_Atomic plain_handler)(int);
static void (*_Atomic informed_handler)(int, siginfo_t *, void *);

/* Under the client's lock. */
static unsigned watchers;
static bool is_wrapped;
static bool was_displaced; /* the program may have kept our handler, to call it or to put it back */
static uint64_t pressed_during;
static bool has_told_time;

/* ---- Seeing the signal. Our handler stands in front of the program's only while a call waits for a transfer. ---- */

static void note_press(void)
{
    int64_t now = ob_now();
    atomic_compare_exchange_strong(&first_press, &(int64_t){0}, now);
    last_press = now;
}

static void on_plain(int number)
{
    note_press();
    plain_handler(number);
}

static void on_informed(int number, siginfo_t *info, void *context)
{
    note_press();
    informed_handler(number, info, context);
}

static bool is_ours(const struct sigaction *action)
{
    return action->sa_handler == on_plain || action->sa_sigaction == on_informed;
}

/* If another thread has set a handler since `expected` was read, that one stays. */
static bool replace(const struct sigaction *expected, const struct sigaction *wanted)
{
    struct sigaction found;
    sigaction(SIGINT, wanted, &found);
    if (found.sa_handler != expected->sa_handler)
        sigaction(SIGINT, &found, NULL);
    return found.sa_handler == expected->sa_handler;
}

static void wrap_handler(void)
{
    struct sigaction theirs;
    sigaction(SIGINT, NULL, &theirs);
    was_displaced |= is_wrapped && !is_ours(&theirs);
    is_wrapped = is_ours(&theirs);
    if (is_wrapped || theirs.sa_handler == SIG_DFL || theirs.sa_handler == SIG_IGN)
        return;
    bool is_informed = theirs.sa_flags & SA_SIGINFO;
    if (was_displaced && (is_informed ? theirs.sa_sigaction != informed_handler : theirs.sa_handler != plain_handler))
        return; /* it may call ours, which must not call it in turn */
    struct sigaction ours = theirs;
    if (is_informed) {
        informed_handler = theirs.sa_sigaction;
        ours.sa_sigaction = on_informed;
    } else {
        plain_handler = theirs.sa_handler;
        ours.sa_handler = on_plain;
    }
    is_wrapped = replace(&theirs, &ours);
    was_displaced |= !is_wrapped;
}

static void unwrap_handler(void)
{
    struct sigaction ours;
    sigaction(SIGINT, NULL, &ours);
    struct sigaction theirs = ours;
    if (ours.sa_handler == on_plain)
        theirs.sa_handler = plain_handler;
    else
        theirs.sa_sigaction = informed_handler;
    was_displaced |= !is_ours(&ours) || !replace(&ours, &theirs);
    is_wrapped = false;
}

/* ---- Answering it ---- */

void ob_interrupt_tell(const ob_session *session, ob_thread *thread)
{
    ob_failure_announce(session, thread, OB_ABANDONED);
}

CUresult ob_interrupt_fail(ob_thread *thread)
{
    ob_interrupt_tell(thread->session, thread);
    return ob_failure_hear(thread);
}

static const char *reason_to_go_on(void)
{
    const char *reason = NULL;
    OB_EACH_SESSION (session)
        reason = reason != NULL ? reason : session->hooks->needs_transfers(session);
    return reason;
}

static uint64_t abandon_downloads(ob_session *session)
{
    ob_buffer tickets = {0};
    uint64_t size = ob_tickets_abandon(session, &tickets);
    if (tickets.size > 0)
        ob_session_send(session, OB_MESSAGE_ABANDON, 0, tickets.bytes, tickets.size);
    ob_buffer_free(&tickets);
    return size;
}

/* Every call that is waiting fails, since any may be waiting for those bytes. None can return before the lock is free.
 */
static void abandon(void)
{
    uint64_t size = 0;
    OB_EACH_SESSION (session)
        if (session->connection.link != NULL && !ob_session_has_ended(session))
            size += ob_parcels_abandon(session->parcels) + ob_ring_abandon(session) + abandon_downloads(session);
    if (size == 0) {
        ob_transfer_say("the rest of the transfer cannot be abandoned: it is on its way, or was reported as done");
        return;
    }
    ob_abandonments++;
    ob_thread *thread;
    for (uint32_t id = 0; (thread = ob_thread_with_id(id)) != NULL; id++)
        if (thread->watches_interrupts)
            ob_interrupt_tell(thread->watched_session, thread);
    ob_transfer_say("abandoned the transfer, so its destination is incomplete. The waiting call fails with "
                    "CUDA_ERROR_TIMEOUT, and the session goes on");
}

static void tell_time(const ob_transfer_outlook *outlook)
{
    const char *reason = reason_to_go_on();
    ob_transfer_say("a transfer has %s to go%s%s; %s%s", ob_format_decimal_size((double)outlook->bytes).text,
                    outlook->time >= OB_SECOND ? ", which takes about " : "",
                    outlook->time >= OB_SECOND ? ob_format_duration(outlook->time).text : "",
                    reason != NULL ? "it cannot be abandoned, because " : "press Ctrl-C again to abandon it",
                    reason != NULL ? reason : "");
}

static void forget_presses(void)
{
    first_press = 0;
    has_told_time = false;
}

static void answer_presses(const ob_transfer_outlook *outlook)
{
    if (outlook->number != pressed_during)
        forget_presses();
    pressed_during = outlook->number;
    int64_t first = first_press, last = last_press;
    if (first == 0 || (!has_told_time && !outlook->is_long))
        return;
    if (!has_told_time)
        tell_time(outlook);
    has_told_time = true;
    if (last - first < SAME_PRESS)
        return;
    if (reason_to_go_on() == NULL)
        abandon();
    else
        tell_time(outlook);
    first_press = last;
}

static void look(ob_thread *thread)
{
    int64_t now = ob_now();
    if (now < thread->next_look)
        return;
    ob_transfer_outlook outlook = ob_transfer_look_ahead();
    if (outlook.bytes < FEWEST_WATCHED_BYTES)
        return;
    thread->next_look = now + LOOK_INTERVAL;
    ob_resume();
    watchers += !thread->watches_interrupts;
    thread->watches_interrupts = true;
    thread->watched_session = thread->session;
    answer_presses(&outlook);
    wrap_handler();
    ob_pause_at_once();
}

bool ob_interrupt_sleep(ob_doorbell *doorbell, ob_condition ready, void *argument, int64_t timeout)
{
    ob_thread *thread = ob_this_thread;
    if (thread == NULL)
        return ob_doorbell_sleep(doorbell, ready, argument, timeout);
    int64_t deadline = timeout >= 0 ? ob_now() + timeout : INT64_MAX;
    for (int64_t left = timeout >= 0 ? timeout : INT64_MAX; left > 0; left = deadline - ob_now()) {
        look(thread);
        if (ob_doorbell_sleep(doorbell, ready, argument, left < LOOK_INTERVAL ? left : LOOK_INTERVAL))
            return true;
    }
    return false;
}

void ob_interrupt_stop_watching(ob_thread *thread)
{
    thread->watches_interrupts = false;
    thread->next_look = 0;
    if (--watchers == 0 && is_wrapped)
        unwrap_handler();
}
