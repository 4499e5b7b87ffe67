#include "client/session/session.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "client/model/context.h"
#include "client/model/remembered.h"
#include "client/process/seat.h"
#include "client/session/entry.h"
#include "client/session/inbox.h"
#include "client/session/timeline.h"
#include "client/session/transfer_progress.h"
#include "client/session/waits.h"
#include "client/session/window.h"
#include "client/transfer/parcel.h"
#include "cudart/cufile.h"
#include "generated/client_calls.h"
#include "protocol/process_ids.h"
#include "protocol/release.h"
#include "protocol/window.h"

_Static_assert((int)OB_OP_COUNT <= (int)OB_JOB_MAX_FUNCTIONS, "every function needs a counter");

ob_session ob_the_session;
static ob_session *const session = &ob_the_session;

/* Held through connecting and through cuInit, and taken before the session's lock. */
static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static bool joined;
static CUresult init_failure;

ob_handle ob_session_pick_handle(void)
{
    return session->window.start + (session->last_handle += OB_HANDLE_STEP) + OB_HANDLE_PICKED_BY_CLIENT;
}

CUresult ob_session_end(const char *format, ...)
{
    /* The line must be out before any caller hears of the failure, because the program may then exit. */
    static pthread_mutex_t ending = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&ending);
    if (session->ended == CUDA_SUCCESS) {
        char reason[1024];
        va_list values;
        va_start(values, format);
        vsnprintf(reason, sizeof reason, format, values);
        va_end(values);
        ob_log("%s", reason);
        if (joined) {
            ob_link_shutdown(session->member.link);
            ob_link_reclaim(session->member.link); /* a call that fails gives the program its memory back */
        }
        session->ended = CUDA_ERROR_DEVICE_UNAVAILABLE;
        session->ready = false;
        ob_entry_is_open = false;
    }
    pthread_mutex_unlock(&ending);
    ob_commands_wake_all();
    return session->ended;
}

CUresult ob_session_lose_link(void)
{
    return ob_session_end("lost the server at %s (%s), and with it all that was on the GPU; check that `outboard "
                          "serve` is running there, and run the program again",
                          session->member.server, ob_link_failure(session->member.link));
}

CUresult ob_session_refuse_reply(void)
{
    return ob_session_end("the server at %s sent a malformed reply; install the same Outboard on both machines",
                          session->member.server);
}

CUresult ob_session_send(ob_message_type type, uint32_t subject, const void *body, size_t size)
{
    return ob_session_submit((ob_message_head){type, subject}, body, size, (ob_link_terms){.express = true});
}

CUresult ob_session_submit(ob_message_head head, const void *body, size_t size, ob_link_terms terms)
{
    terms.deadline = OB_NO_DEADLINE;
    int64_t started = ob_unlikely(ob_timeline_is_on()) ? ob_now() : 0;
    struct iovec parts[] = {{&head, sizeof head}, {(void *)body, size}};
    if (ob_link_submit(session->member.link, parts, size > 0 ? 2 : 1, terms, NULL) != OB_OK) {
        ob_inbox_read_last_words();
        return ob_session_lose_link();
    }
    atomic_fetch_add_explicit(&session->member.counters->bytes_sent, sizeof head + size, memory_order_relaxed);
    if (ob_unlikely(started != 0)) {
        bool is_batch = head.type == OB_MESSAGE_COMMANDS && size < OB_LONG_MESSAGE;
        ob_timeline_add_bytes(is_batch ? OB_TRACK_BATCHES : OB_TRACK_UPLOADS, started, ob_now(), sizeof head + size);
    }
    return CUDA_SUCCESS;
}

/* As with the real driver, a child cannot use CUDA once its parent has; before that, it starts afresh. */
static void after_fork_in_child(void)
{
    bool was_ready = session->device_count > 0;
    if (joined)
        ob_job_abandon(&session->member);
    joined = false;
    pthread_mutex_init(&starting, NULL);
    *session = (ob_session){.ended = was_ready ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS,
                            .debug = session->debug,
                            .connected = was_ready,
                            .window = session->window,
                            .driver_version = session->driver_version,
                            .error_texts = session->error_texts};
    ob_entry_is_open = false;
    ob_lock_after_fork();
    ob_thread_after_fork();
    ob_commands_after_fork();
    ob_inbox_after_fork();
}

__attribute__((constructor)) static void set_up(void)
{
    const char *debug = getenv("OUTBOARD_DEBUG");
    session->debug = debug != NULL ? (int)strtol(debug, NULL, 10) : 0;
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

/* The link stays open, because later destructors may still call us. */
__attribute__((destructor)) static void expect_exit(void)
{
    if (joined)
        ob_link_expect_exit(session->member.link);
}

static CUresult greet(ob_thread *thread)
{
    static char texts[OB_MAX_ERROR_TEXTS + 2];
    memset(texts, 0, sizeof texts); /* a parent may have filled it before a fork */
    ob_lock();
    CUresult result = ob_call_obHello(thread, &session->driver_version, &session->worker_address_end, texts);
    ob_unlock();
    if (session->driver_version > CUDA_VERSION) /* a newer version may give a function another signature */
        session->driver_version = CUDA_VERSION;
    for (char *end = strchr(texts, '\n'); end != NULL; end = strchr(end + 1, '\n'))
        *end = '\0';
    session->error_texts = texts;
    return result;
}

static CUresult open_session(ob_thread *thread)
{
    ob_error error;
    int64_t started = ob_now();
    if ((session->window.size == 0 && ob_window_choose(&error) != OB_OK) ||
        ob_job_join(OB_SERVICE_CUDA, &session->member, &error) != OB_OK)
        return ob_session_end("%s", error.message);
    joined = true;
    ob_timeline_start();
    ob_wait_note_connected(started);
    ob_open open = {OB_CALLS_DIGEST, session->window};
    CUresult result = ob_session_send(OB_MESSAGE_OPEN, ob_release_own(), &open, sizeof open);
    if (result != CUDA_SUCCESS)
        return result;
    if (!ob_commands_start() || !ob_inbox_start())
        return ob_session_end("cannot start a thread; raise the limits on processes and memory");
    result = greet(thread);
    if (result != CUDA_SUCCESS)
        return ob_session_end("the driver on %s does not answer (CUDA error %d); check `nvidia-smi` there",
                              session->member.server, result);
    session->connected = true;
    return CUDA_SUCCESS;
}

CUresult ob_session_connect(ob_thread *thread)
{
    if (session->ready)
        return CUDA_SUCCESS;
    pthread_mutex_lock(&starting);
    CUresult result = session->connected ? CUDA_SUCCESS : session->ended;
    if (!session->connected && result == CUDA_SUCCESS)
        result = open_session(thread);
    pthread_mutex_unlock(&starting);
    return result;
}

static CUresult list_driver_settings(ob_buffer *settings)
{
    for (char **setting = environ; setting != NULL && *setting != NULL; setting++) {
        if (strncmp(*setting, "CUDA_", strlen("CUDA_")) != 0 ||
            (ob_seat_is_taken && strncmp(*setting, "CUDA_VISIBLE_DEVICES=", strlen("CUDA_VISIBLE_DEVICES=")) == 0))
            continue;
        uint8_t *to = ob_buffer_extend(settings, strlen(*setting) + 1);
        if (to == NULL)
            return CUDA_ERROR_OUT_OF_MEMORY;
        memcpy(to, *setting, strlen(*setting) + 1);
    }
    return CUDA_SUCCESS;
}

static void explain_init_failure(CUresult result)
{
    const char *visible = ob_seat_is_taken ? NULL : getenv("CUDA_VISIBLE_DEVICES");
    if (result == CUDA_ERROR_NO_DEVICE && visible != NULL)
        ob_log("CUDA_VISIBLE_DEVICES=%s selects no GPU of %s; change or unset it", visible, session->member.server);
    else if (result == CUDA_ERROR_NO_DEVICE)
        ob_log("the server at %s has no GPU; check `nvidia-smi` there, or name another", session->member.server);
    else if (session->ended == CUDA_SUCCESS)
        ob_log("the driver on %s did not start (%s); check `nvidia-smi` there", session->member.server,
               ob_result_name(result) != NULL ? ob_result_name(result) : "unknown error");
}

static CUresult start_driver(ob_thread *thread)
{
    static ob_device_facts devices[OB_MAX_DEVICES];
    ob_buffer settings = {0};
    int count = 0;
    size_t answers_size = 0;
    uint8_t *answers = malloc(OB_MAX_REMEMBERED);
    CUresult result = answers != NULL ? list_driver_settings(&settings) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS)
        result = ob_call_obInit(thread, 0, (const char *)settings.bytes, settings.size, &count, devices,
                                &session->loading_mode, &answers_size, answers);
    ob_buffer_free(&settings);
    ob_remembered_start(answers, result == CUDA_SUCCESS ? ob_min(answers_size, OB_MAX_REMEMBERED) : 0);
    if (result == CUDA_SUCCESS && (count < 1 || count > OB_MAX_DEVICES))
        result = ob_session_refuse_reply();
    if (result == CUDA_SUCCESS)
        result = ob_context_make_primaries(count);
    if (result != CUDA_SUCCESS) {
        explain_init_failure(result);
        return result;
    }
    const char *blocking = getenv("CUDA_LAUNCH_BLOCKING");
    session->launches_block = blocking != NULL && strcmp(blocking, "1") == 0;
    ob_submit_obIntroduce(thread, OB_POST, (unsigned)getpid(), ob_pid_space());
    ob_parcels_start();
    ob_transfer_progress_start();
    session->devices = devices;
    session->device_count = count;
    session->ready = true;
    return CUDA_SUCCESS;
}

CUresult ob_cuInit(ob_thread *thread, unsigned int Flags)
{
    ob_cufile_explain_if_caller();
    if (Flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = ob_session_connect(thread);
    if (result != CUDA_SUCCESS || session->ready)
        return result;
    pthread_mutex_lock(&starting);
    ob_lock();
    if (session->ended == CUDA_SUCCESS && !session->ready && init_failure == CUDA_SUCCESS)
        init_failure = start_driver(thread);
    result = session->ended != CUDA_SUCCESS ? session->ended : init_failure;
    ob_unlock();
    pthread_mutex_unlock(&starting);
    return result;
}

CUresult ob_cuModuleGetLoadingMode(ob_thread *thread, CUmoduleLoadingMode *mode)
{
    if (mode == NULL || session->loading_mode == 0)
        return ob_recall_cuModuleGetLoadingMode(thread, 0, mode);
    *mode = session->loading_mode;
    return CUDA_SUCCESS;
}

CUresult ob_cuDriverGetVersion(ob_thread *thread, int *driverVersion)
{
    if (driverVersion == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = ob_session_connect(thread);
    if (result == CUDA_SUCCESS)
        *driverVersion = session->driver_version;
    return result;
}
