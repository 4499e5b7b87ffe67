/* The answer to `outboard status`. docs/server/operating.md describes it. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/json.h"
#include "supervisor/state.h"
#include "supervisor/store_host.h"

enum { FORMAT_VERSION = 1 };

/* A worker wrote some of these numbers, and readers of JSON may take no more than 63 bits. */
static void put_number(ob_json *json, yyjson_mut_val *to, const char *name, uint64_t number)
{
    yyjson_mut_obj_add_uint(json->doc, to, name, number & INT64_MAX);
}

static uint64_t seconds_since(int64_t then)
{
    return then >= 0 && then < ob_now() ? (uint64_t)((ob_now() - then) / OB_SECOND) : 0;
}

/* The names are only compared: a worker wrote them. */
static void list_gpus(ob_json *json, yyjson_mut_val *numbers, const ob_gpu_list *served, const ob_account *account)
{
    for (const ob_gpu *gpu = served->gpus; gpu < served->gpus + served->count; gpu++) {
        for (size_t i = 0; i < OB_MAX_GPUS; i++) {
            if ((account->devices >> i & 1) != 0 && strncmp(account->device_names[i], gpu->name, sizeof gpu->name) == 0)
                yyjson_mut_arr_add_uint(json->doc, numbers, gpu->number);
        }
    }
}

static void put_workers_text(ob_json *json, yyjson_mut_val *to, const char *name, const char *text, size_t room)
{
    char copy[sizeof((ob_account *)NULL)->move_failure];
    snprintf(copy, sizeof copy, "%.*s", (int)room - 1, text);
    if (copy[0] != '\0')
        ob_json_add_text(json, to, name, copy);
}

static void describe_mobility(ob_json *json, yyjson_mut_val *made, const ob_account *account)
{
    uint32_t mobility = account->mobility;
    yyjson_mut_obj_add_bool(json->doc, made, "has_standby", mobility != OB_NO_STANDBY);
    yyjson_mut_obj_add_bool(json->doc, made, "moving", mobility > OB_HAS_STANDBY);
    put_number(json, made, "failed_moves", account->moves_failed);
    put_workers_text(json, made, "cannot_move", account->move_obstacle, sizeof account->move_obstacle);
    put_workers_text(json, made, "move_failure", account->move_failure, sizeof account->move_failure);
}

static void describe_session(ob_json *json, yyjson_mut_val *made, const ob_supervisor *supervisor,
                             const ob_session *session)
{
    const ob_account *account = session->account;
    put_number(json, made, "session", session->number);
    ob_json_add_text(json, made, "key", session->principal->terms.name);
    ob_json_add_text(json, made, "client", session->client);
    put_number(json, made, "worker_pid", (uint64_t)session->worker);
    ob_json_add_text(json, made, "worker_version", session->release);
    list_gpus(json, yyjson_mut_obj_add_arr(json->doc, made, "gpus"), &supervisor->gpu_check.served, account);
    put_number(json, made, "memory_bytes", account->memory);
    put_number(json, made, "host_memory_bytes", ob_account_host_memory(account));
    put_number(json, made, "received_bytes", account->received);
    put_number(json, made, "sent_bytes", account->sent);
    put_number(json, made, "age_seconds", seconds_since(session->started_at));
    put_number(json, made, "idle_seconds", seconds_since(account->active_at));
    yyjson_mut_obj_add_bool(json->doc, made, "parked", account->rest != OB_AWAKE);
    yyjson_mut_obj_add_bool(json->doc, made, "waiting_for_memory", account->rest == OB_WAITING_FOR_ROOM);
    yyjson_mut_obj_add_bool(json->doc, made, "waiting_for_place", session->has_no_slot && account->cut_at == 0);
    yyjson_mut_obj_add_bool(json->doc, made, "cut", account->cut_at != 0);
    describe_mobility(json, made, account);
}

static void describe_key(ob_json *json, yyjson_mut_val *made, const ob_supervisor *supervisor,
                         const ob_principal *principal)
{
    ob_json_add_text(json, made, "name", principal->terms.name);
    put_number(json, made, "memory_bytes",
               principal->accounting != NULL ? ob_accounting_total(principal->accounting) : 0);
    ob_json_add_nonzero(json, made, "memory_limit_bytes", principal->terms.memory);
    ob_json_add_nonzero(json, made, "session_limit", principal->terms.sessions);
    put_number(json, made, "host_memory_bytes", ob_principal_measure_host(supervisor, principal));
    ob_json_add_nonzero(json, made, "host_memory_limit_bytes", ob_principal_host_limit(supervisor, principal));
    ob_store_holding stored = ob_store_host_measure(supervisor, principal);
    put_number(json, made, "store_bytes", stored.bytes);
    ob_json_add_nonzero(json, made, "store_limit_bytes", stored.limit);
}

static void describe(ob_json *json, yyjson_mut_val *whole, const ob_supervisor *supervisor, const ob_principal *asker)
{
    put_number(json, whole, "version", FORMAT_VERSION);
    ob_json_add_text(json, whole, "server_version", OB_VERSION_STRING);
    yyjson_mut_obj_add_bool(json->doc, whole, "draining", supervisor->is_draining);
    ob_json_add_text(json, whole, "asked_by", asker->terms.name);
    yyjson_mut_val *keys = yyjson_mut_obj_add_arr(json->doc, whole, "keys");
    yyjson_mut_val *sessions = yyjson_mut_obj_add_arr(json->doc, whole, "sessions");
    const ob_principal *principal;
    TAILQ_FOREACH (principal, &supervisor->principals, entry) {
        if (!principal->is_refused && ob_principal_may_see(asker, principal))
            describe_key(json, yyjson_mut_arr_add_obj(json->doc, keys), supervisor, principal);
    }
    const ob_session *session, *shown[OB_MAX_SESSIONS];
    size_t count = 0;
    LIST_FOREACH (session, &supervisor->sessions, entry) {
        if (ob_session_is_cuda(session) && ob_principal_may_see(asker, session->principal))
            shown[count++] = session;
    }
    while (count-- > 0) /* oldest first */
        describe_session(json, yyjson_mut_arr_add_obj(json->doc, sessions), supervisor, shown[count]);
}

/* In a file, because the text may be more than the channel holds. On failure the worker gets no file, and ends. */
void ob_status_send(const ob_supervisor *supervisor, const ob_principal *asker, int channel)
{
    ob_json json;
    ob_json_begin(&json);
    yyjson_mut_val *whole = yyjson_mut_obj(json.doc);
    describe(&json, whole, supervisor, asker);
    char *text = ob_json_end(&json, whole, 0);
    size_t size = text != NULL ? strlen(text) : 0;
    int file = memfd_create("outboard-status", MFD_CLOEXEC);
    ob_fd_send_note(channel, &size, sizeof size, size > 0 && ob_fd_write(file, text, size) ? file : -1);
    if (file >= 0)
        close(file);
    free(text);
}
