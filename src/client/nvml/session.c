#include "client/nvml/session.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "client/nvml/cache.h"
#include "job/job.h"
#include "job/servers.h"
#include "nvml_functions.h"
#include "place/place.h"

_Static_assert((int)OB_NVML_FUNCTION_COUNT <= (int)OB_JOB_MAX_FUNCTIONS, "each function has a counter");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the sessions */
static struct session {
    enum { IDLE, CONNECTED, UNREACHABLE, LOST } state; /* only nvmlInit tries again after a failure */
    ob_job_connection connection;
    unsigned long initializations;
    size_t init_index; /* the first nvmlInit and its flags, which a new worker is given too */
    unsigned init_flags;
    bool explained_absence;
    bool owes_shutdown_reply;                    /* nobody waits for it */
} sessions[OB_MAX_SERVERS], *session = sessions; /* the selected one */
static size_t server_count;

static _Thread_local int cancel_state;

void ob_nvml_lock(void)
{
    /* A thread that was cancelled inside an exchange would keep the lock and leave half a message. */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_mutex_lock(&lock);
    session = sessions;
}

void ob_nvml_unlock(void)
{
    pthread_mutex_unlock(&lock);
    pthread_setcancelstate(cancel_state, NULL);
}

size_t ob_nvml_server_count(void)
{
    static ob_servers servers;
    if (server_count == 0 && ob_servers_of_process(&servers, NULL) == OB_OK)
        server_count = servers.count;
    return ob_max(server_count, 1); /* connecting will say what is wrong with the list */
}

void ob_nvml_select(size_t server)
{
    session = &sessions[server];
}

static void leave_parent_session(void)
{
    for (session = sessions; session < sessions + OB_MAX_SERVERS; session++) {
        if (session->state != CONNECTED)
            continue;
        ob_job_abandon(&session->connection);
        session->state = IDLE;
    }
    ob_nvml_unlock();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(ob_nvml_lock, ob_nvml_unlock, leave_parent_session);
    ob_places_start();
}

__attribute__((destructor)) static void expect_exit(void)
{
    for (size_t i = 0; i < OB_MAX_SERVERS; i++)
        if (sessions[i].state == CONNECTED)
            ob_link_expect_exit(sessions[i].connection.link);
}

bool ob_nvml_is_connected(void)
{
    return session->state == CONNECTED;
}

static nvmlReturn_t lose(const char *cause)
{
    ob_log("NVML lost the server at %s (%s); check that `outboard serve` is still running there",
           session->connection.server, cause);
    ob_job_abandon(&session->connection);
    ob_link_close(session->connection.link);
    session->connection.link = NULL;
    session->state = LOST;
    ob_nvml_cache_clear((size_t)(session - sessions));
    return NVML_ERROR_GPU_IS_LOST;
}

nvmlReturn_t ob_nvml_reject_reply(void)
{
    return lose("it sent a malformed reply");
}

static ob_status send_request(size_t index, ob_nvml_message *request)
{
    if (request->name[0] == '\0')
        snprintf(request->name, sizeof request->name, "%s", ob_nvml_functions[index].name);
    ob_status status = ob_nvml_send(session->connection.link, request);
    session->connection.counters->bytes_sent += request->wire_size;
    return status;
}

static ob_status receive_replies(ob_nvml_message *replies, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        ob_status status = ob_nvml_receive(session->connection.link, &replies[i]);
        if (status != OB_OK) {
            while (i > 0)
                free(replies[--i].storage);
            return status;
        }
        session->connection.counters->bytes_received += replies[i].wire_size;
    }
    return OB_OK;
}

static nvmlReturn_t round_trip(size_t index, ob_nvml_message *requests, ob_nvml_message *replies, size_t count)
{
    ob_job_counters *counters = session->connection.counters;
    int64_t started = ob_now();
    ob_status status = OB_OK;
    for (size_t i = 0; i < count && status == OB_OK; i++)
        status = send_request(index, &requests[i]);
    if (status == OB_OK && session->owes_shutdown_reply && (status = receive_replies(replies, 1)) == OB_OK)
        free(replies->storage);
    session->owes_shutdown_reply = false;
    if (status == OB_OK)
        status = receive_replies(replies, count);
    if (status == OB_INVALID)
        return ob_nvml_reject_reply();
    if (status != OB_OK)
        return lose(status == OB_NO_MEMORY ? "no memory for its reply" : ob_link_failure(session->connection.link));

    if (counters->functions[index].round_trips == 0)
        snprintf(counters->functions[index].name, OB_JOB_MAX_NAME, "%s", ob_nvml_functions[index].name);
    counters->functions[index].round_trips++;
    counters->calls++;
    counters->round_trips++;
    uint64_t waited = (uint64_t)(ob_now() - started);
    counters->wait_nanoseconds += waited;
    counters->functions[index].nanoseconds += waited;
    counters->nanoseconds[OB_CAUSE_NETWORK] += waited;
    if (ob_places_are_wanted) {
        ob_job_place place;
        ob_place_find_here(&place);
        ob_place_add(counters, &place, ob_nvml_functions[index].name, (ob_job_cost){1, waited, waited});
    }
    return NVML_SUCCESS;
}

/* For the calls that take at most the flags of nvmlInitWithFlags and return only a result. */
static nvmlReturn_t ask(size_t index, unsigned flags, bool prefetches)
{
    ob_nvml_message request = {0}, reply;
    if (index == OB_nvmlInitWithFlags)
        request.parts[0] = (ob_nvml_bytes){(uint8_t *)&flags, sizeof flags};
    nvmlReturn_t result = !prefetches ? round_trip(index, &request, &reply, 1)
                                      : ob_nvml_cache_initialize((size_t)(session - sessions), index, &request, &reply);
    if (result != NVML_SUCCESS)
        return result;
    free(reply.storage);
    if (reply.result == NVML_ERROR_LIBRARY_NOT_FOUND && !session->explained_absence) {
        session->explained_absence = true;
        ob_log("the server at %s has no libnvidia-ml.so.1; install it there with NVIDIA's driver",
               session->connection.server);
    }
    return reply.result;
}

static nvmlReturn_t connect_to_server(void)
{
    ob_error error;
    ob_servers_choose((size_t)(session - sessions));
    if (ob_job_join(OB_SERVICE_NVML, &session->connection, &error) != OB_OK) {
        if (session->state == IDLE)
            ob_log("%s", error.message);
        session->state = UNREACHABLE;
        return NVML_ERROR_DRIVER_NOT_LOADED;
    }
    session->state = CONNECTED;
    session->owes_shutdown_reply = false;
    nvmlReturn_t result =
        session->initializations > 0 ? ask(session->init_index, session->init_flags, false) : NVML_SUCCESS;
    return result != NVML_SUCCESS && session->state == CONNECTED ? lose("NVML would not start there again") : result;
}

static nvmlReturn_t need_session(void)
{
    switch (session->state) {
    case IDLE:
        return connect_to_server();
    case CONNECTED:
        return NVML_SUCCESS;
    default:
        return session->initializations > 0 ? NVML_ERROR_GPU_IS_LOST : NVML_ERROR_UNINITIALIZED;
    }
}

nvmlReturn_t ob_nvml_exchange_all(size_t index, ob_nvml_message *requests, ob_nvml_message *replies, size_t count)
{
    nvmlReturn_t result = need_session();
    return result == NVML_SUCCESS ? round_trip(index, requests, replies, count) : result;
}

nvmlReturn_t ob_nvml_exchange(size_t index, ob_nvml_message *request, ob_nvml_message *reply)
{
    return ob_nvml_exchange_all(index, request, reply, 1);
}

bool ob_nvml_answer_locally(void)
{
    if (session->state != CONNECTED)
        return session->state == IDLE; /* in the child of a fork */
    if (ob_link_has_failed(session->connection.link))
        return false;
    session->connection.counters->calls++;
    return true;
}

static nvmlReturn_t initialize_selected(size_t index, unsigned flags)
{
    nvmlReturn_t result = session->state == CONNECTED ? NVML_SUCCESS : connect_to_server();
    if (result != NVML_SUCCESS)
        return result;
    if (session->initializations > 0) {
        session->connection.counters->calls++;
    } else {
        session->init_index = index;
        session->init_flags = flags;
        result = ask(index, flags, true);
    }
    session->initializations += result == NVML_SUCCESS;
    return result;
}

static nvmlReturn_t shut_down_selected(void)
{
    if (session->initializations == 0)
        return session->state == CONNECTED ? ask(OB_nvmlShutdown, 0, false) : NVML_ERROR_UNINITIALIZED;
    if (session->state == CONNECTED)
        session->connection.counters->calls++;
    if (--session->initializations > 0)
        return NVML_SUCCESS;
    ob_nvml_cache_clear((size_t)(session - sessions));
    if (session->state == CONNECTED) { /* a failure shows in the next round trip */
        send_request(OB_nvmlShutdown, &(ob_nvml_message){0});
        session->owes_shutdown_reply = true;
    }
    return NVML_SUCCESS;
}

static nvmlReturn_t shut_down_first(size_t count)
{
    nvmlReturn_t result = NVML_SUCCESS;
    for (session = sessions; session < sessions + count; session++) {
        nvmlReturn_t own = shut_down_selected();
        result = result != NVML_SUCCESS ? result : own;
    }
    return result;
}

nvmlReturn_t ob_nvml_initialize(size_t index, unsigned flags)
{
    for (size_t server = 0; server < ob_nvml_server_count(); server++) {
        ob_nvml_select(server);
        nvmlReturn_t result = initialize_selected(index, flags);
        if (result != NVML_SUCCESS) {
            shut_down_first(server);
            return result;
        }
    }
    return NVML_SUCCESS;
}

nvmlReturn_t ob_nvml_shut_down(void)
{
    return shut_down_first(ob_nvml_server_count());
}
