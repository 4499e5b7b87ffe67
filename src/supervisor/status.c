/* The answer to `outboard status`. docs/server/operating.md describes it. */
#include <json-c/json.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "supervisor/state.h"
#include "supervisor/store_host.h"

enum { FORMAT_VERSION = 1 };

static void put_number(json_object *to, const char *name, uint64_t number)
{
    json_object_object_add(to, name, json_object_new_int64((int64_t)(number & INT64_MAX)));
}

static void put_limit(json_object *to, const char *name, uint64_t limit)
{
    json_object_object_add(to, name, limit != 0 ? json_object_new_int64((int64_t)limit) : NULL);
}

static void put_text(json_object *to, const char *name, const char *text)
{
    json_object_object_add(to, name, json_object_new_string(text));
}

static void put_switch(json_object *to, const char *name, bool is_on)
{
    json_object_object_add(to, name, json_object_new_boolean(is_on));
}

static uint64_t seconds_since(int64_t then)
{
    return then >= 0 && then < ob_now() ? (uint64_t)((ob_now() - then) / OB_SECOND) : 0;
}

/* The names are only compared: a worker wrote them. */
static json_object *list_gpus(const ob_gpu_list *served, const ob_account *account)
{
    json_object *numbers = json_object_new_array();
    for (const ob_gpu *gpu = served->gpus; numbers != NULL && gpu < served->gpus + served->count; gpu++) {
        for (size_t i = 0; i < OB_MAX_GPUS; i++) {
            if ((account->devices >> i & 1) != 0 && strncmp(account->device_names[i], gpu->name, sizeof gpu->name) == 0)
                json_object_array_add(numbers, json_object_new_int((int)gpu->number));
        }
    }
    return numbers;
}

static json_object *describe_session(const ob_supervisor *supervisor, const ob_session *session)
{
    const ob_account *account = session->account;
    json_object *made = json_object_new_object();
    if (made == NULL)
        return NULL;
    put_number(made, "session", session->number);
    put_text(made, "key", session->holder->terms.name);
    put_text(made, "client", session->client);
    put_number(made, "worker_pid", (uint64_t)session->worker);
    json_object_object_add(made, "gpus", list_gpus(&supervisor->gpu_check.served, account));
    put_number(made, "memory_bytes", account->memory);
    put_number(made, "host_memory_bytes", ob_account_host_memory(account));
    put_number(made, "received_bytes", account->received);
    put_number(made, "sent_bytes", account->sent);
    put_number(made, "age_seconds", seconds_since(session->started_at));
    put_number(made, "idle_seconds", seconds_since(account->active_at));
    put_switch(made, "parked", account->rest != OB_AWAKE);
    put_switch(made, "waiting_for_memory", account->rest == OB_WAITING_FOR_ROOM);
    put_switch(made, "waiting_for_place", session->has_no_place && account->cut_at == 0);
    put_switch(made, "cut", account->cut_at != 0);
    return made;
}

static json_object *describe_key(const ob_supervisor *supervisor, const ob_holder *holder)
{
    json_object *made = json_object_new_object();
    if (made == NULL)
        return NULL;
    put_text(made, "name", holder->terms.name);
    put_number(made, "memory_bytes", holder->ledger != NULL ? ob_ledger_total(holder->ledger) : 0);
    put_limit(made, "memory_limit_bytes", holder->terms.memory);
    put_limit(made, "session_limit", holder->terms.sessions);
    put_number(made, "host_memory_bytes", ob_holder_measure_host(supervisor, holder));
    put_limit(made, "host_memory_limit_bytes", ob_holder_host_limit(supervisor, holder));
    ob_store_holding stored = ob_store_host_measure(supervisor, holder);
    put_number(made, "store_bytes", stored.bytes);
    put_limit(made, "store_limit_bytes", stored.limit);
    return made;
}

static bool describe(const ob_supervisor *supervisor, const ob_holder *asker, json_object *whole)
{
    json_object *keys = json_object_new_array(), *sessions = json_object_new_array();
    put_number(whole, "version", FORMAT_VERSION);
    put_text(whole, "server_version", OB_VERSION_STRING);
    put_switch(whole, "draining", supervisor->is_draining);
    put_text(whole, "asked_by", asker->terms.name);
    json_object_object_add(whole, "keys", keys);
    json_object_object_add(whole, "sessions", sessions);
    if (keys == NULL || sessions == NULL)
        return false;
    const ob_holder *holder;
    TAILQ_FOREACH (holder, &supervisor->holders, entry) {
        if (!holder->is_refused && ob_holder_may_see(asker, holder))
            json_object_array_add(keys, describe_key(supervisor, holder));
    }
    const ob_session *session, *shown[OB_MAX_SESSIONS];
    size_t count = 0;
    LIST_FOREACH (session, &supervisor->sessions, entry) {
        if (ob_session_is_cuda(session) && ob_holder_may_see(asker, session->holder))
            shown[count++] = session;
    }
    while (count-- > 0) /* oldest first */
        json_object_array_add(sessions, describe_session(supervisor, shown[count]));
    return true;
}

/* In a file, because the text may be more than the channel holds. On failure the worker gets no file, and ends. */
void ob_status_send(const ob_supervisor *supervisor, const ob_holder *asker, int channel)
{
    json_object *whole = json_object_new_object();
    const char *text =
        whole != NULL && describe(supervisor, asker, whole) ? json_object_to_json_string_ext(whole, 0) : NULL;
    size_t size = text != NULL ? strlen(text) : 0;
    int file = memfd_create("outboard-status", MFD_CLOEXEC);
    ob_fd_send_note(channel, &size, sizeof size, size > 0 && ob_fd_write(file, text, size) ? file : -1);
    if (file >= 0)
        close(file);
    json_object_put(whole);
}
