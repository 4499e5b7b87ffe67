#include <errno.h>
#include <event2/http.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/quantity.h"
#include "server/core/machine_memory.h"
#include "supervisor/process/confine.h"
#include "supervisor/process/spawn.h"
#include "supervisor/state.h"
#include "supervisor/store_host.h"

enum { MAX_HANDSHAKES = 4096, ACCEPTS_A_TURN = 32, TICK_MICROSECONDS = 500000 };

/* A worker that the driver holds in the kernel cannot be killed, and must not keep the server from stopping. */
#define STOP_PATIENCE (5 * OB_SECOND)

static const int handled_signals[OB_HANDLED_SIGNALS] = {SIGTERM, SIGINT, SIGCHLD};

static void listen_again(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events;
    ob_supervisor *supervisor = argument;
    for (size_t i = 0; !supervisor->is_paused && i < supervisor->listeners.count; i++)
        event_add(supervisor->listening[i], NULL);
}

static void hold_signals(bool are_held)
{
    sigset_t handled;
    sigemptyset(&handled);
    for (size_t i = 0; i < OB_COUNT(handled_signals); i++)
        sigaddset(&handled, handled_signals[i]);
    sigprocmask(are_held ? SIG_BLOCK : SIG_UNBLOCK, &handled, NULL);
}

void ob_supervisor_pause(ob_supervisor *supervisor, bool is_paused)
{
    supervisor->is_paused = is_paused;
    hold_signals(is_paused);
    for (size_t i = 0; is_paused && i < supervisor->listeners.count; i++)
        event_del(supervisor->listening[i]);
    listen_again(-1, 0, supervisor);
}

static void accept_handshakes(evutil_socket_t listener, short events, void *argument)
{
    (void)events;
    ob_supervisor *supervisor = argument;
    size_t which = 0;
    while (supervisor->listeners.sockets[which] != listener)
        which++;
    for (int i = 0; i < ACCEPTS_A_TURN; i++) {
        int socket = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (socket < 0) {
            if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
                /* The listener stays readable, so without a pause the loop would spin. */
                event_del(supervisor->listening[which]);
                event_add(supervisor->listen_again, &(struct timeval){.tv_usec = 100000});
            }
            return;
        }
        ob_handshake_start(supervisor, socket, supervisor->listeners.addresses[which].scheme);
    }
}

/* Ends whatever the child started too, while its unreaped pid still names its process group. Returns 0 if none. */
static pid_t reap_one(int *wait_status)
{
    siginfo_t ended = {0};
    if (waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) != 0 || ended.si_pid == 0)
        return 0;
    if (getsid(ended.si_pid) == ended.si_pid)
        kill(-ended.si_pid, SIGKILL);
    return waitpid(ended.si_pid, wait_status, 0);
}

static void reap_children(ob_supervisor *supervisor)
{
    int status;
    for (pid_t child; (child = reap_one(&status)) > 0;) {
        if (child == supervisor->gpu_check.probe)
            supervisor->gpu_check.probe = 0;
        else if (child == supervisor->spare.worker)
            ob_spare_worker_forget(supervisor);
        else if (!ob_restart_reap(supervisor, child, status))
            ob_session_reaped(supervisor, child, status);
    }
}

/* A session whose client is away is not waited for, and nor is anything that holds no GPU. */
static size_t count_running(const ob_supervisor *supervisor)
{
    size_t count = 0;
    const ob_session *each;
    LIST_FOREACH (each, &supervisor->sessions, entry)
        count += ob_session_is_cuda(each) && !each->is_ending && !ob_session_is_disconnected(supervisor, each);
    return count;
}

static void start_draining(ob_supervisor *supervisor)
{
    supervisor->is_draining = true;
    supervisor->drain_deadline = ob_now() + supervisor->options.drain_timeout;
    ob_spare_worker_stop(supervisor);
    const ob_session *each;
    LIST_FOREACH (each, &supervisor->sessions, entry)
        each->account->stops_at = supervisor->drain_deadline;
    size_t running = count_running(supervisor);
    if (running > 0)
        ob_log_with((ob_log_fields){.event = "draining"},
                    "stopping: %zu session%s may run for up to %s; a second signal stops at once", running,
                    running == 1 ? "" : "s", ob_format_duration(supervisor->options.drain_timeout).text);
}

static void move_on(ob_supervisor *supervisor)
{
    ob_handshakes_retry(supervisor);
    if (supervisor->is_draining && (count_running(supervisor) == 0 || ob_now() >= supervisor->drain_deadline))
        event_base_loopbreak(supervisor->loop);
}

static void tick(evutil_socket_t fd, short events, void *supervisor)
{
    (void)fd, (void)events;
    ob_principals_review(supervisor);
    ob_principals_watch_host(supervisor);
    ob_disconnected_review(supervisor);
    ob_spare_worker_start(supervisor);
    move_on(supervisor);
}

static void handle_signal(evutil_socket_t number, short events, void *argument)
{
    (void)events;
    ob_supervisor *supervisor = argument;
    if (number == SIGCHLD)
        reap_children(supervisor);
    else if (number == SIGTERM && !supervisor->is_draining)
        start_draining(supervisor);
    else if (number != SIGTERM || !supervisor->options.is_for_one_job) /* which hears it from Slurm and from its host */
        event_base_loopbreak(supervisor->loop);
    move_on(supervisor);
}

/* Raises the descriptor limit, and leaves half of it for everything else. */
static size_t room_for_handshakes(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0)
        limit.rlim_cur = limit.rlim_max;
    return ob_max(1, ob_min(MAX_HANDSHAKES, limit.rlim_cur / 2));
}

static bool add_events(ob_supervisor *supervisor)
{
    hold_signals(true);
    for (size_t i = 0; i < OB_COUNT(handled_signals); i++) {
        supervisor->signals[i] = evsignal_new(supervisor->loop, handled_signals[i], handle_signal, supervisor);
        if (supervisor->signals[i] == NULL || event_add(supervisor->signals[i], NULL) != 0)
            return false;
    }
    for (size_t i = 0; i < supervisor->listeners.count; i++) {
        supervisor->listening[i] = event_new(supervisor->loop, supervisor->listeners.sockets[i], EV_READ | EV_PERSIST,
                                             accept_handshakes, supervisor);
        if (supervisor->listening[i] == NULL || event_add(supervisor->listening[i], NULL) != 0)
            return false;
    }
    supervisor->listen_again = evtimer_new(supervisor->loop, listen_again, supervisor);
    supervisor->tick = event_new(supervisor->loop, -1, EV_PERSIST, tick, supervisor);
    return supervisor->listen_again != NULL && supervisor->tick != NULL &&
           event_add(supervisor->tick, &(struct timeval){.tv_usec = TICK_MICROSECONDS}) == 0;
}

static void log_for_libevent(int severity, const char *message)
{
    ob_log("%s%s", severity == EVENT_LOG_ERR ? "" : "warning: ", message);
}

static void close_listeners(const ob_listeners *listeners)
{
    for (size_t i = 0; i < listeners->count; i++)
        close(listeners->sockets[i]);
}

ob_supervisor *ob_supervisor_new(const ob_listeners *listeners, const ob_link_settings *settings, const ob_secret *key,
                                 const char *driver_path)
{
    ob_supervisor *supervisor = malloc(sizeof *supervisor);
    if (supervisor == NULL) {
        close_listeners(listeners);
        return NULL;
    }
    *supervisor = (ob_supervisor){
        .listeners = *listeners, .settings = *settings, .driver_path = driver_path, .spare.is_wanted = true};
    supervisor->locks = memfd_create("outboard-locks", MFD_CLOEXEC);
    supervisor->machine_memory = ob_machine_memory_total();
    supervisor->max_handshakes = room_for_handshakes();
    TAILQ_INIT(&supervisor->handshakes);
    LIST_INIT(&supervisor->sessions);
    TAILQ_INIT(&supervisor->principals);
    signal(SIGPIPE, SIG_IGN); /* whoever read our log may have gone */
    event_set_log_callback(log_for_libevent);
    supervisor->loop = event_base_new();
    if (supervisor->locks < 0 || supervisor->loop == NULL || !add_events(supervisor) ||
        !ob_principals_add_owner(supervisor, key)) {
        ob_supervisor_free(supervisor);
        return NULL;
    }
    return supervisor;
}

ob_worker_config *ob_supervisor_common_config(ob_supervisor *supervisor)
{
    return &supervisor->common;
}

ob_status ob_supervisor_configure(ob_supervisor *supervisor, const ob_serve_options *options, ob_error *error)
{
    supervisor->options = *options;
    supervisor->common.is_unconfined = options->is_unconfined;
    supervisor->common.logs_json = options->logs_json;
    supervisor->common.park_after = options->park_after;
    supervisor->common.never_parks = options->never_parks;
    supervisor->common.never_dials = options->never_dials;
    supervisor->common.grace = options->grace;
    if (options->invocation != NULL && !ob_restart_listen(supervisor))
        return ob_error_set(error, OB_SYSTEM, "out of memory or descriptors; raise this process's limits");
    ob_status status = ob_store_host_configure(supervisor, options->store_dir, options->store_limit, error);
    if (status != OB_OK)
        return status;
    /* A list that has broken since the rehearsal is met as by any running server. */
    if ((status = ob_principals_read(supervisor, error)) != OB_OK && options->bequest != NULL &&
        !options->is_rehearsal) {
        supervisor->key_list.file = (struct stat){0};
        status = OB_OK;
    }
    return status == OB_OK && options->bequest != NULL ? ob_inheritance_take(supervisor, options->bequest, error)
                                                       : status;
}

void ob_supervisor_take_over(ob_supervisor *supervisor, const char *failure)
{
    const ob_bequest *bequest = supervisor->options.bequest;
    supervisor->options.bequest = NULL;
    reap_children(supervisor);
    ob_principals_take_over(supervisor);
    ob_store_host_take_over(supervisor);
    ob_restart_conclude(supervisor, bequest, failure);
}

void ob_supervisor_run(ob_supervisor *supervisor)
{
    if (supervisor->options.is_unconfined)
        ob_log("warning: workers are not confined, so a worker can read this user's files, keys included");
    else
        ob_confine_announce();
    uint64_t store = ob_store_host_measure(supervisor, TAILQ_FIRST(&supervisor->principals)).limit;
    ob_spawn_rank_above((double)store / (double)supervisor->machine_memory);
    ob_principals_clear_away(supervisor);
    ob_gpu_check_start(supervisor);
    hold_signals(false);
    event_base_dispatch(supervisor->loop);
}

static void free_event(struct event *event)
{
    if (event != NULL)
        event_free(event);
}

static bool has_workers(const ob_supervisor *supervisor)
{
    return supervisor->session_count > 0 || supervisor->spare.worker > 0 || supervisor->gpu_check.probe > 0;
}

static void await_workers(ob_supervisor *supervisor, int64_t patience)
{
    int64_t deadline = ob_now() + patience;
    while (has_workers(supervisor) && ob_now() < deadline) {
        nanosleep(&(struct timespec){.tv_nsec = OB_MILLISECOND}, NULL);
        reap_children(supervisor);
    }
}

static bool is_any_storing(const ob_supervisor *supervisor)
{
    const ob_session *each = LIST_FIRST(&supervisor->sessions);
    while (each != NULL && !each->account->is_storing)
        each = LIST_NEXT(each, entry);
    return each != NULL;
}

static void stop_children(ob_supervisor *supervisor)
{
    /* The probe is waited for too: just after its fork, it still holds the listening sockets. */
    pid_t probe = supervisor->gpu_check.probe;
    ob_gpu_check_stop(supervisor);
    supervisor->gpu_check.probe = probe;
    ob_spare_worker_stop(supervisor);
    ob_session *session;
    for (session = LIST_FIRST(&supervisor->sessions); session != NULL; session = LIST_NEXT(session, entry))
        ob_session_evict(session, NULL);
    int64_t latest = ob_now() + OB_STORING_GRACE_MS * OB_MILLISECOND;
    do
        await_workers(supervisor, OB_WORKER_GRACE_MS * OB_MILLISECOND);
    while (is_any_storing(supervisor) && ob_now() < latest);
    for (session = LIST_FIRST(&supervisor->sessions); session != NULL; session = LIST_NEXT(session, entry))
        kill(session->worker, SIGKILL);
    await_workers(supervisor, STOP_PATIENCE);
    while (!LIST_EMPTY(&supervisor->sessions)) {
        pid_t worker = LIST_FIRST(&supervisor->sessions)->worker;
        ob_log("worker %d is stuck in the driver; it will end when the driver lets it", worker);
        ob_session_reaped(supervisor, worker, 0);
    }
}

bool ob_supervisor_free(ob_supervisor *supervisor)
{
    ob_restart_free(supervisor);
    for (size_t i = 0; i < OB_MAX_LISTENERS; i++)
        free_event(supervisor->listening[i]);
    free_event(supervisor->listen_again);
    free_event(supervisor->tick);
    if (supervisor->http != NULL)
        evhttp_free(supervisor->http);
    free(supervisor->http_limiter);
    close_listeners(&supervisor->listeners);
    ob_handshakes_dismiss(supervisor);
    stop_children(supervisor);
    bool is_saved = ob_store_host_stop(supervisor);
    ob_principals_free(supervisor);
    if (supervisor->locks >= 0)
        close(supervisor->locks);
    for (size_t i = 0; i < OB_HANDLED_SIGNALS; i++)
        free_event(supervisor->signals[i]);
    if (supervisor->loop != NULL)
        event_base_free(supervisor->loop);
    yyjson_mut_doc_free(supervisor->inherited_texts);
    free(supervisor);
    return is_saved;
}
