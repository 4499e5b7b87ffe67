/* Requests that wait. The guest's own thread answers them, so that no client's slow link holds up another. */
#include <inttypes.h>
#include <stdlib.h>

#include "store/service/guest.h"

#define CUT_CHECK_INTERVAL (250 * OB_MILLISECOND) /* another guest's cut grows too long without any event */

/* A snapshot that a thread of its own is writing. */
typedef struct ob_saving {
    ob_guest *guest;
    ob_pin *pin;
    uint64_t version;
    ob_failure failure;
    bool is_over; /* under the space's `meeting` */
    pthread_cond_t ended;
} ob_saving;

void ob_space_wake_locked(ob_space *space)
{
    for (ob_guest *each = LIST_FIRST(&space->guests); each != NULL; each = LIST_NEXT(each, space_entry)) {
        if (atomic_load(&each->is_waiting))
            ob_endpoint_wake(each->connection.endpoint);
    }
}

void ob_space_wake(ob_space *space)
{
    pthread_mutex_lock(&space->meeting);
    ob_space_wake_locked(space);
    pthread_mutex_unlock(&space->meeting);
}

ob_wait *ob_waits_add(ob_guest *guest)
{
    const ob_store_connection *connection = &guest->connection;
    /* The last place is kept for the lock, which a put or a pin needs. */
    if (guest->wait_count >= OB_STORE_MAX_WAITS + (connection->frame.kind == OB_VERB_LOCK ? 1U : 0U)) {
        ob_fail(&guest->failure, OB_STORE_INVALID, "this handle is at the limit of %d calls that wait; finish some",
                OB_STORE_MAX_WAITS);
        return NULL;
    }
    ob_wait *wait = &guest->waits[guest->wait_count++];
    *wait = (ob_wait){.id = connection->frame.id,
                      .verb = connection->frame.kind,
                      .after = connection->head.terms.number,
                      .timeout_ms = connection->head.terms.timeout_ms,
                      .deadline = ob_deadline_after(connection->head.terms.timeout_ms)};
    atomic_store(&guest->is_waiting, true); /* before it first looks, so that no wake-up is missed */
    guest->is_answered = true;
    return wait;
}

void ob_serve_wait(ob_guest *guest)
{
    ob_waits_add(guest);
}

void ob_serve_lock(ob_guest *guest)
{
    if (guest->wants_commit_lock) {
        ob_connection_refuse(&guest->connection);
    } else if (ob_waits_add(guest) != NULL) {
        pthread_mutex_lock(&guest->space->meeting);
        TAILQ_INSERT_TAIL(&guest->space->committers, guest, commit_entry);
        pthread_mutex_unlock(&guest->space->meeting);
        guest->wants_commit_lock = true;
    }
}

void ob_serve_unlock(ob_guest *guest)
{
    if (!guest->wants_commit_lock)
        return;
    guest->wants_commit_lock = false;
    pthread_mutex_lock(&guest->space->meeting);
    TAILQ_REMOVE(&guest->space->committers, guest, commit_entry);
    ob_space_wake_locked(guest->space);
    pthread_mutex_unlock(&guest->space->meeting);
}

static void *save(void *argument)
{
    ob_saving *saving = argument;
    ob_guest *guest = saving->guest;
    ob_store_service *service = guest->service;
    ob_space *space = guest->space;
    ob_saver_snapshot(service, space, saving->pin, &saving->failure);
    ob_space_unpin(space, saving->pin);
    free(saving->pin);
    pthread_mutex_lock(&space->meeting);
    saving->is_over = true;
    pthread_cond_signal(&saving->ended);
    ob_endpoint_wake(guest->connection.endpoint);
    pthread_mutex_unlock(&space->meeting);
    ob_service_note_thread_left(service);
    return NULL;
}

static bool check_has_folder(ob_guest *guest)
{
    return guest->space->is_kept ||
           ob_fail(&guest->failure, OB_STORE_UNSUPPORTED,
                   "the store keeps its tensors in memory only; start its server with --store-dir");
}

void ob_serve_sync(ob_guest *guest)
{
    guest->answer.version = guest->space->version;
    if (check_has_folder(guest))
        ob_saver_sync(guest->service, guest->space, guest->answer.version, &guest->failure);
}

void ob_serve_snapshot(ob_guest *guest)
{
    ob_pin *pin = ob_guest_find_pin(guest);
    if (pin == NULL || pin->purpose != OB_PIN_SNAPSHOT) {
        ob_connection_refuse(&guest->connection);
        return;
    }
    if (!check_has_folder(guest))
        return;
    ob_wait *wait = ob_waits_add(guest);
    if (wait == NULL)
        return;
    if ((wait->saving = malloc(sizeof *wait->saving)) != NULL) {
        *wait->saving = (ob_saving){guest, pin, .version = pin->version};
        if (ob_service_start_thread(guest->service, "ob-store-snap", save, wait->saving)) {
            ob_table_remove(&guest->pins, guest->connection.head.terms.pin);
            return;
        }
    }
    free(wait->saving);
    guest->wait_count--;
    guest->is_answered = ob_fail_exhausted(&guest->failure);
}

static bool has_new_version(ob_guest *guest, const ob_wait *wait, ob_terms *answer, ob_failure *failure)
{
    if (ob_space_access(guest->space, &guest->tenant) == OB_ACCESS_NONE)
        ob_fail(failure, OB_STORE_DENIED, "the space \"%s\" is no longer shared with this key", guest->space_name);
    else if ((answer->version = guest->space->version) > wait->after)
        return true;
    else if (ob_now() >= wait->deadline)
        ob_fail(failure, wait->timeout_ms == OB_NO_WAIT ? OB_STORE_AGAIN : OB_STORE_TIMED_OUT,
                "no version after %" PRIu64 " came in %d ms", wait->after, wait->timeout_ms);
    return failure->result != OB_STORE_OK;
}

static bool is_over(ob_guest *guest, ob_wait *wait, ob_terms *answer, ob_failure *failure)
{
    if (wait->verb == OB_VERB_WAIT)
        return has_new_version(guest, wait, answer, failure);
    if (wait->verb == OB_VERB_BARRIER)
        return ob_round_attend(guest, wait, answer, failure);
    pthread_mutex_lock(&guest->space->meeting);
    if (wait->saving == NULL)
        ob_sleepers_give_commit_lock(guest->space);
    bool has_ended = wait->saving != NULL ? wait->saving->is_over : TAILQ_FIRST(&guest->space->committers) == guest;
    pthread_mutex_unlock(&guest->space->meeting);
    if (has_ended && wait->saving != NULL) {
        answer->version = wait->saving->version;
        *failure = wait->saving->failure;
        free(wait->saving);
    }
    return has_ended;
}

int64_t ob_waits_attend(ob_guest *guest)
{
    int64_t next = OB_NO_DEADLINE;
    for (size_t i = 0; i < guest->wait_count;) {
        ob_wait *wait = &guest->waits[i];
        ob_terms answer = {0};
        ob_failure failure = {0};
        if (is_over(guest, wait, &answer, &failure)) {
            ob_guest_reply(guest, wait->id, &answer, &failure);
            *wait = guest->waits[--guest->wait_count];
            continue;
        }
        if ((wait->verb == OB_VERB_BARRIER || wait->verb == OB_VERB_LOCK) && ob_now() + CUT_CHECK_INTERVAL < next)
            next = ob_now() + CUT_CHECK_INTERVAL;
        if ((wait->verb == OB_VERB_BARRIER || wait->verb == OB_VERB_WAIT) && wait->deadline < next)
            next = wait->deadline;
        i++;
    }
    atomic_store(&guest->is_waiting, guest->wait_count > 0);
    return next;
}

void ob_waits_end(ob_guest *guest)
{
    ob_serve_unlock(guest);
    for (ob_wait *each = guest->waits; each < guest->waits + guest->wait_count; each++) {
        pthread_mutex_lock(&guest->space->meeting);
        while (each->saving != NULL && !each->saving->is_over)
            pthread_cond_wait(&each->saving->ended, &guest->space->meeting);
        pthread_mutex_unlock(&guest->space->meeting);
        free(each->saving);
    }
}
