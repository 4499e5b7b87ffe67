#include "client/process/start.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "client/model/device.h"
#include "client/model/remembered.h"
#include "client/model/visit.h"
#include "client/move/move.h"
#include "client/process/device_list.h"
#include "client/process/notices.h"
#include "client/session/entry.h"
#include "client/session/parcel.h"
#include "client/session/transfer_progress.h"
#include "client/session/window.h"
#include "cudart/cufile.h"
#include "generated/client_calls.h"
#include "place/place.h"
#include "protocol/process_ids.h"
#include "protocol/release.h"

ob_driver_facts ob_driver;

/* Held through connecting and through cuInit, and taken before the client's lock. */
static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool is_connected;
static CUresult failure; /* of either, which is not tried again */

/* As with the real driver, a child cannot use CUDA once its parent has; before that, it starts afresh. */
static void after_fork_in_child(void)
{
    bool has_started = ob_device_count > 0;
    OB_EACH_SESSION (session) {
        if (!has_started)
            ob_window_release(session);
        ob_session_abandon(session);
        session->ended = has_started ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
    }
    ob_session_count = has_started ? ob_session_count : 0;
    is_connected = has_started;
    failure = has_started ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
    pthread_mutex_init(&starting, NULL);
    ob_entry_shut(CUDA_ERROR_NOT_INITIALIZED);
    ob_lock_after_fork();
    ob_thread_after_fork();
}

__attribute__((constructor)) static void set_up(void)
{
    const char *debug = getenv("OUTBOARD_DEBUG");
    ob_debug = debug != NULL ? (int)strtol(debug, NULL, 10) : 0;
    pthread_atfork(NULL, NULL, after_fork_in_child);
    ob_places_start();
}

/* ---- Connecting ---- */

static CUresult greet(ob_thread *thread)
{
    ob_session *session = thread->session;
    ob_open open = {ob_essential_signature(), session->window};
    CUresult result = ob_session_send(session, OB_MESSAGE_OPEN, ob_release_own(), &open, sizeof open);
    if (result != CUDA_SUCCESS)
        return result;
    int version = 0;
    char *texts = memset(ob_driver.error_texts, 0, sizeof ob_driver.error_texts);
    ob_signature_list list = {0};
    uint64_t signatures[OB_OP_COUNT] = {0};
    ob_lock();
    result = ob_call_obHello(thread, &version, &session->model->worker_address_end, texts, ob_signatures_digest(),
                             OB_OP_COUNT, &list, signatures);
    ob_operations_compare(&session->operations, &list, signatures);
    ob_unlock();
    if (result != CUDA_SUCCESS)
        return ob_session_end(session, "the driver on %s does not answer (CUDA error %d); check `nvidia-smi` there",
                              session->connection.server, result);
    for (char *end = strchr(texts, '\n'); end != NULL; end = strchr(end + 1, '\n'))
        *end = '\0';
    if (version < ob_driver.version) {
        ob_driver.version = version;
        memcpy(ob_driver.oldest_server, session->connection.server, sizeof ob_driver.oldest_server);
    }
    return ob_move_offer(thread);
}

static CUresult open_session(ob_thread *thread, ob_session *session)
{
    ob_error error;
    if (ob_window_choose(session, ob_session_count, &error) != OB_OK)
        return ob_session_end(session, "%s", error.message);
    if ((session->model = calloc(1, sizeof *session->model)) == NULL)
        return ob_session_lack_memory(session);
    const char *blocking = getenv("CUDA_LAUNCH_BLOCKING");
    session->model->launches_block = blocking != NULL && strcmp(blocking, "1") == 0;
    session->model->selected.thread = UINT32_MAX;
    ob_visit before = ob_visit_begin(thread, session);
    CUresult result = ob_session_open(session, &ob_client_hooks);
    return ob_visit_end(thread, before, result == CUDA_SUCCESS ? greet(thread) : result);
}

static CUresult open_sessions(ob_thread *thread)
{
    static ob_servers servers; /* too large for the stack of someone else's thread */
    ob_error error;
    if (ob_servers_of_process(&servers, &error) != OB_OK)
        return ob_session_end(ob_sessions, "%s", error.message);
    for (unsigned number = 0; number < servers.count; number++)
        ob_sessions[number].number = number;
    ob_session_count = (unsigned)servers.count;
    ob_driver.version = CUDA_VERSION; /* a newer version may give a function another signature */
    OB_EACH_SESSION (session) {
        CUresult result = open_session(thread, session);
        if (result != CUDA_SUCCESS)
            return result;
    }
    is_connected = true;
    return CUDA_SUCCESS;
}

CUresult ob_connect(ob_thread *thread)
{
    if (is_connected)
        return CUDA_SUCCESS;
    pthread_mutex_lock(&starting);
    if (!is_connected && failure == CUDA_SUCCESS)
        failure = open_sessions(thread);
    CUresult result = is_connected ? CUDA_SUCCESS : failure;
    pthread_mutex_unlock(&starting);
    return result;
}

CUresult ob_cuDriverGetVersion(ob_thread *thread, int *driverVersion)
{
    CUresult result = driverVersion != NULL ? ob_connect(thread) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        *driverVersion = ob_driver.version;
    return result;
}

/* ---- Starting the drivers ---- */

/* One server's worker selects its devices; among those of several, device_list.c does. */
static CUresult list_driver_settings(ob_buffer *settings)
{
    for (char **setting = environ; setting != NULL && *setting != NULL; setting++) {
        if (strncmp(*setting, "CUDA_", strlen("CUDA_")) != 0 ||
            (ob_session_count > 1 && strncmp(*setting, "CUDA_VISIBLE_DEVICES=", strlen("CUDA_VISIBLE_DEVICES=")) == 0))
            continue;
        uint8_t *to = ob_buffer_extend(settings, strlen(*setting) + 1);
        if (to == NULL)
            return CUDA_ERROR_OUT_OF_MEMORY;
        memcpy(to, *setting, strlen(*setting) + 1);
    }
    return CUDA_SUCCESS;
}

static void explain_init_failure(const ob_session *session, CUresult result)
{
    const char *visible = ob_session_count > 1 ? NULL : getenv("CUDA_VISIBLE_DEVICES");
    if (result == CUDA_ERROR_NO_DEVICE && visible != NULL)
        ob_log("CUDA_VISIBLE_DEVICES=%s selects no GPU of %s; change or unset it", visible, session->connection.server);
    else if (result == CUDA_ERROR_NO_DEVICE)
        ob_log("the server at %s has no GPU; check `nvidia-smi` there, or name another", session->connection.server);
    else if (!ob_session_has_ended(session))
        ob_log("the driver on %s did not start (%s); check `nvidia-smi` there", session->connection.server,
               ob_result_name(result) != NULL ? ob_result_name(result) : "unknown error");
}

static CUresult start_driver(ob_thread *thread, ob_offered_devices *offered)
{
    ob_session *session = thread->session;
    ob_buffer settings = {0};
    size_t answers_size = 0;
    uint8_t *answers = malloc(OB_MAX_REMEMBERED);
    CUresult result = answers != NULL ? list_driver_settings(&settings) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS)
        result = ob_call_obInit(thread, 0, (const char *)settings.bytes, settings.size, &offered->count, offered->facts,
                                &session->model->loading_mode, &answers_size, answers,
                                ob_signatures_digest() + OB_REMEMBERED_VERSION);
    ob_buffer_free(&settings);
    ob_remembered_start(session->model, answers, result == CUDA_SUCCESS ? ob_min(answers_size, OB_MAX_REMEMBERED) : 0);
    if (result == CUDA_SUCCESS && (offered->count < 1 || offered->count > OB_MAX_DEVICES))
        result = ob_session_refuse_reply(session);
    if (result != CUDA_SUCCESS) {
        explain_init_failure(session, result);
        return result;
    }
    return ob_submit_obIntroduce(thread, OB_POST, (unsigned)getpid(), ob_pid_space());
}

static void *start_one(void *argument)
{
    ob_offered_devices *offered = argument;
    ob_thread *thread = ob_this_thread != NULL ? ob_this_thread : ob_enter_early(OB_OP_cuInit);
    if (thread == NULL)
        return ob_pointer_to(CUDA_ERROR_OUT_OF_MEMORY);
    ob_visit before = ob_visit_begin(thread, offered->session);
    ob_lock();
    CUresult result = start_driver(thread, offered);
    ob_unlock();
    return ob_pointer_to(ob_visit_end(thread, before, result));
}

/* Side by side, since a driver takes a tenth of a second or more to start. */
static CUresult start_all(ob_offered_devices *offered)
{
    pthread_t threads[OB_MAX_SERVERS];
    bool has_thread[OB_MAX_SERVERS] = {false};
    unsigned count = ob_session_count;
    for (unsigned i = 0; i < count; i++) {
        offered[i].session = &ob_sessions[i];
        has_thread[i] = i > 0 && pthread_create(&threads[i], NULL, start_one, &offered[i]) == 0;
    }
    CUresult result = CUDA_SUCCESS;
    for (unsigned i = 0; i < count; i++) {
        void *outcome = NULL;
        if (has_thread[i])
            pthread_join(threads[i], &outcome);
        else
            outcome = start_one(&offered[i]);
        result = result != CUDA_SUCCESS ? result : (CUresult)ob_handle_of(outcome);
    }
    return result;
}

static void clean_up_thread(ob_thread *thread)
{
    if (ob_entry_status != CUDA_SUCCESS)
        return;
    ob_lock();
    ob_stream_destroy_own(thread);
    ob_unlock();
}

static CUresult start(void)
{
    ob_offered_devices *offered = calloc(ob_session_count, sizeof *offered);
    CUresult result = offered != NULL ? start_all(offered) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS) {
        ob_lock();
        result = ob_device_list_make(offered);
        ob_unlock();
    }
    free(offered);
    if (result != CUDA_SUCCESS)
        return result;
    OB_EACH_SESSION (session)
        ob_parcels_start(session->parcels);
    ob_transfer_progress_start();
    ob_thread_on_exit(clean_up_thread);
    atomic_compare_exchange_strong(&ob_entry_status, &(CUresult){CUDA_ERROR_NOT_INITIALIZED}, CUDA_SUCCESS);
    return CUDA_SUCCESS;
}

CUresult ob_cuInit(ob_thread *thread, unsigned int Flags)
{
    ob_cufile_explain_if_caller();
    CUresult result = Flags == 0 ? ob_connect(thread) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS || ob_entry_status == CUDA_SUCCESS)
        return result;
    pthread_mutex_lock(&starting);
    if (ob_entry_status == CUDA_ERROR_NOT_INITIALIZED && failure == CUDA_SUCCESS)
        failure = start();
    result = ob_entry_status == CUDA_ERROR_NOT_INITIALIZED ? failure : ob_entry_status;
    pthread_mutex_unlock(&starting);
    return result;
}
