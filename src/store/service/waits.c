/* Requests that wait. The client's own thread answers them, so that no client's slow link holds up another. */
#include <inttypes.h>
#include <stdlib.h>

#include "store/service/client.h"

#define CUT_CHECK_INTERVAL (250 * OB_MILLISECOND) /* another client's cut grows too long without any event */

/* A snapshot that a thread of its own is writing. */
typedef struct ob_snapshot_job {
    ob_client *client;
    ob_pin *pin;
    uint64_t version;
    ob_failure failure;
    bool is_over; /* under the space's `clients_lock` */
    pthread_cond_t ended;
} ob_snapshot_job;

void ob_space_wake_locked(ob_space *space)
{
    for (ob_client *each = LIST_FIRST(&space->clients); each != NULL; each = LIST_NEXT(each, space_entry)) {
        if (atomic_load(&each->is_waiting))
            ob_endpoint_wake(each->connection.endpoint);
    }
}

void ob_space_wake(ob_space *space)
{
    pthread_mutex_lock(&space->clients_lock);
    ob_space_wake_locked(space);
    pthread_mutex_unlock(&space->clients_lock);
}

ob_wait *ob_waits_add(ob_client *client)
{
    const ob_store_connection *connection = &client->connection;
    /* The last place is kept for the lock, which a put or a pin needs. */
    if (client->wait_count >= OB_STORE_MAX_WAITS + (connection->frame.kind == OB_OPCODE_LOCK ? 1U : 0U)) {
        ob_fail(&client->failure, OB_STORE_INVALID, "this handle is at the limit of %d calls that wait; finish some",
                OB_STORE_MAX_WAITS);
        return NULL;
    }
    ob_wait *wait = &client->waits[client->wait_count++];
    *wait = (ob_wait){.id = connection->frame.id,
                      .opcode = connection->frame.kind,
                      .after = connection->header.params.number,
                      .timeout_ms = connection->header.params.timeout_ms,
                      .deadline = ob_deadline_after(connection->header.params.timeout_ms)};
    atomic_store(&client->is_waiting, true); /* before it first looks, so that no wake-up is missed */
    client->is_answered = true;
    return wait;
}

void ob_serve_wait(ob_client *client)
{
    ob_waits_add(client);
}

void ob_serve_lock(ob_client *client)
{
    if (client->wants_commit_lock) {
        ob_connection_refuse(&client->connection);
    } else if (ob_waits_add(client) != NULL) {
        pthread_mutex_lock(&client->space->clients_lock);
        TAILQ_INSERT_TAIL(&client->space->committers, client, commit_entry);
        pthread_mutex_unlock(&client->space->clients_lock);
        client->wants_commit_lock = true;
    }
}

void ob_serve_unlock(ob_client *client)
{
    if (!client->wants_commit_lock)
        return;
    client->wants_commit_lock = false;
    pthread_mutex_lock(&client->space->clients_lock);
    TAILQ_REMOVE(&client->space->committers, client, commit_entry);
    ob_space_wake_locked(client->space);
    pthread_mutex_unlock(&client->space->clients_lock);
}

static void *save(void *argument)
{
    ob_snapshot_job *snapshot_job = argument;
    ob_client *client = snapshot_job->client;
    ob_store_service *service = client->service;
    ob_space *space = client->space;
    ob_writeback_snapshot(service, space, snapshot_job->pin, &snapshot_job->failure);
    ob_space_unpin(space, snapshot_job->pin);
    free(snapshot_job->pin);
    pthread_mutex_lock(&space->clients_lock);
    snapshot_job->is_over = true;
    pthread_cond_signal(&snapshot_job->ended);
    ob_endpoint_wake(client->connection.endpoint);
    pthread_mutex_unlock(&space->clients_lock);
    ob_service_note_thread_left(service);
    return NULL;
}

static bool check_has_folder(ob_client *client)
{
    return client->space->is_persistent ||
           ob_fail(&client->failure, OB_STORE_UNSUPPORTED,
                   "the store keeps its tensors in memory only; start its server with --store-dir");
}

void ob_serve_sync(ob_client *client)
{
    client->answer.version = client->space->version;
    if (check_has_folder(client))
        ob_writeback_sync(client->service, client->space, client->answer.version, &client->failure);
}

void ob_serve_snapshot(ob_client *client)
{
    ob_pin *pin = ob_client_find_pin(client);
    if (pin == NULL || pin->purpose != OB_PIN_SNAPSHOT) {
        ob_connection_refuse(&client->connection);
        return;
    }
    if (!check_has_folder(client))
        return;
    ob_wait *wait = ob_waits_add(client);
    if (wait == NULL)
        return;
    if ((wait->snapshot_job = malloc(sizeof *wait->snapshot_job)) != NULL) {
        *wait->snapshot_job = (ob_snapshot_job){client, pin, .version = pin->version};
        if (ob_service_start_thread(client->service, "ob-store-snap", save, wait->snapshot_job)) {
            ob_table_remove(&client->pins, client->connection.header.params.pin);
            return;
        }
    }
    free(wait->snapshot_job);
    client->wait_count--;
    client->is_answered = ob_fail_exhausted(&client->failure);
}

static bool has_new_version(ob_client *client, const ob_wait *wait, ob_params *answer, ob_failure *failure)
{
    if (ob_space_access(client->space, &client->identity) == OB_ACCESS_NONE)
        ob_fail(failure, OB_STORE_DENIED, "the space \"%s\" is no longer shared with this key", client->space_name);
    else if ((answer->version = client->space->version) > wait->after)
        return true;
    else if (ob_now() >= wait->deadline)
        ob_fail(failure, wait->timeout_ms == OB_NO_WAIT ? OB_STORE_AGAIN : OB_STORE_TIMED_OUT,
                "no version after %" PRIu64 " came in %d ms", wait->after, wait->timeout_ms);
    return failure->result != OB_STORE_OK;
}

static bool is_over(ob_client *client, ob_wait *wait, ob_params *answer, ob_failure *failure)
{
    if (wait->opcode == OB_OPCODE_WAIT)
        return has_new_version(client, wait, answer, failure);
    if (wait->opcode == OB_OPCODE_BARRIER)
        return ob_round_poll(client, wait, answer, failure);
    pthread_mutex_lock(&client->space->clients_lock);
    if (wait->snapshot_job == NULL)
        ob_evict_commit_lock_holder(client->space);
    bool has_ended =
        wait->snapshot_job != NULL ? wait->snapshot_job->is_over : TAILQ_FIRST(&client->space->committers) == client;
    pthread_mutex_unlock(&client->space->clients_lock);
    if (has_ended && wait->snapshot_job != NULL) {
        answer->version = wait->snapshot_job->version;
        *failure = wait->snapshot_job->failure;
        free(wait->snapshot_job);
    }
    return has_ended;
}

int64_t ob_waits_poll(ob_client *client)
{
    int64_t next = OB_NO_DEADLINE;
    for (size_t i = 0; i < client->wait_count;) {
        ob_wait *wait = &client->waits[i];
        ob_params answer = {0};
        ob_failure failure = {0};
        if (is_over(client, wait, &answer, &failure)) {
            ob_client_reply(client, wait->id, &answer, &failure);
            *wait = client->waits[--client->wait_count];
            continue;
        }
        if ((wait->opcode == OB_OPCODE_BARRIER || wait->opcode == OB_OPCODE_LOCK) &&
            ob_now() + CUT_CHECK_INTERVAL < next)
            next = ob_now() + CUT_CHECK_INTERVAL;
        if ((wait->opcode == OB_OPCODE_BARRIER || wait->opcode == OB_OPCODE_WAIT) && wait->deadline < next)
            next = wait->deadline;
        i++;
    }
    atomic_store(&client->is_waiting, client->wait_count > 0);
    return next;
}

void ob_waits_end(ob_client *client)
{
    ob_serve_unlock(client);
    for (ob_wait *each = client->waits; each < client->waits + client->wait_count; each++) {
        pthread_mutex_lock(&client->space->clients_lock);
        while (each->snapshot_job != NULL && !each->snapshot_job->is_over)
            pthread_cond_wait(&each->snapshot_job->ended, &client->space->clients_lock);
        pthread_mutex_unlock(&client->space->clients_lock);
        free(each->snapshot_job);
    }
}
