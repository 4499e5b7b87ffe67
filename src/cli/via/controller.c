#include "cli/via/controller.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "cli/system/orphan.h"
#include "cli/via/background.h"
#include "cli/via/remote_shell.h"
#include "link/dial.h"
#include "link/tcp/tcp.h"

#define STOP_PATIENCE (30 * OB_SECOND)
#define REDIAL_PATIENCE (30 * OB_SECOND)
#define SHORTEST_PAUSE (250 * OB_MILLISECOND)
#define LONGEST_PAUSE (10 * OB_SECOND)
#define LONGEST_IDLE_PAUSE (120 * OB_SECOND) /* when nobody waits, or only the user can help */
#define DIRECT_PATIENCE (2 * OB_SECOND)
enum { SILENT_BEATS = 4 };

static struct {
    ob_remote_shell_options how;
    const ob_start_note *start;
    ob_remote_shell *current, *next; /* `current` carries the tunnel, and is kept until `next` has answered */
    ob_tunnel *tunnel;
    unsigned silent_beats;
    ob_started_note started; /* port 0 until then */
    ob_address address, direct;
    struct event *listening, *commanded, *check;
    ob_followed followed;
    int64_t next_since, redial_at, pause, stop_by;
    bool server_has_gone, is_tunnel_used, was_denied;
    bool has_tried_direct; /* to stop the server, since the last pause */
    bool is_lingering;     /* the job has ended, but the server could not be told yet */
    bool must_not_linger;
} controller;

static void check_in(int64_t delay)
{
    event_add(controller.check, &(struct timeval){delay / OB_SECOND, delay % OB_SECOND / OB_MICROSECOND});
}

static void drop_tunnel(int64_t patience)
{
    event_del(controller.listening); /* whoever dials meanwhile waits in the queue */
    ob_tunnel_free(controller.tunnel);
    ob_remote_shell_free(controller.current, patience);
    controller.tunnel = NULL;
    controller.current = NULL;
    controller.silent_beats = 0;
}

static void drop_next(void)
{
    ob_remote_shell_free(controller.next, 0);
    controller.next = NULL;
    controller.has_tried_direct = false;
    size_t longest = controller.is_lingering || controller.was_denied ? LONGEST_IDLE_PAUSE : LONGEST_PAUSE;
    controller.pause = (int64_t)ob_min(ob_max((size_t)controller.pause * 3 / 2, SHORTEST_PAUSE), longest);
    controller.redial_at = ob_now() + controller.pause;
    check_in(controller.pause);
}

static _Noreturn void leave(void)
{
    const ob_plan *plan = controller.how.plan;
    ob_remote_shell_free(controller.next, 0);
    drop_tunnel(controller.server_has_gone ? 2 * OB_SECOND : 0);
    if (plan->backend->clean_up != NULL)
        plan->backend->clean_up(plan);
    _exit(EXIT_SUCCESS);
}

static _Noreturn void give_up(const ob_error *error)
{
    ob_controller_report report = {.error = *error};
    ob_fd_send(OB_CONTROL_FD, &report, sizeof report, OB_NO_DEADLINE);
    leave();
}

static void note_server_gone(const char *why, size_t length)
{
    ob_error error;
    ob_error_set(&error, OB_UNREACHABLE, "the server on %s has stopped: %.*s", controller.how.plan->place, (int)length,
                 why);
    if (controller.started.port == 0)
        give_up(&error);
    if (!controller.server_has_gone && controller.stop_by == 0)
        ob_log("%s", error.message);
    controller.server_has_gone = true;
    check_in(0);
}

static void admit(evutil_socket_t listener, short events, void *argument)
{
    (void)events, (void)argument;
    int socket = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    controller.is_tunnel_used = true;
    if (socket >= 0 && controller.tunnel != NULL)
        ob_tunnel_add(controller.tunnel, socket);
    else if (socket >= 0)
        ob_turn_away(socket);
    else if (errno == EMFILE || errno == ENFILE)
        ob_fd_poll(NULL, 0, ob_now() + 10 * OB_MILLISECOND);
}

static void report_start(const ob_started_note *note)
{
    controller.started = *note;
    char *name = controller.started.name; /* it will be a word of a script */
    name[sizeof note->name - 1] = '\0';
    name[strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789-")] = '\0';
    controller.how.host_name = name;
    ob_controller_report report = {.direct.port = (uint16_t)note->port, .tunnelled = controller.address};
    memcpy(report.direct.host, note->host, sizeof note->host);
    if (controller.how.plan->direct_host[0] != '\0')
        memcpy(report.direct.host, controller.how.plan->direct_host, sizeof report.direct.host);
    controller.direct = report.direct;
    ob_fd_send(OB_CONTROL_FD, &report, sizeof report, OB_NO_DEADLINE);
}

static void hear(ob_note note, const void *body, size_t size)
{
    controller.pause = 0;
    controller.was_denied = false;
    if (note == OB_NOTE_STARTED && size == sizeof controller.started && controller.started.port == 0)
        report_start(body);
    else if (note == OB_NOTE_STOPPED)
        note_server_gone(body, size);
}

static void lose(void)
{
    static const char why[] = "the connection to it ended";
    bool is_final = !controller.how.plan->backend->can_redial || controller.started.port == 0;
    drop_tunnel(is_final || controller.server_has_gone ? 2 * OB_SECOND : 0);
    if (is_final)
        note_server_gone(why, strlen(why));
    check_in(0);
}

static void send_start(void)
{
    static char note[OB_MAX_NOTE]; /* ob_words_split bounds the options far below this */
    const ob_words *options = &controller.how.plan->serve_options;
    char *end = mempcpy(note, controller.start, sizeof *controller.start);
    for (size_t i = 0; i < options->count; i++)
        end = stpcpy(end, options->list[i]) + 1;
    ob_tunnel_say(controller.tunnel, OB_NOTE_START, note, (size_t)(end - note));
}

static void take_over(int in, int out)
{
    static const ob_tunnel_owner owner = {hear, lose, NULL};
    drop_tunnel(0);
    controller.current = controller.next;
    controller.next = NULL;
    if ((controller.tunnel = ob_tunnel_new(controller.how.loop, in, out, &owner)) == NULL) {
        lose();
        return;
    }
    event_add(controller.listening, NULL);
    if (controller.stop_by != 0)
        ob_tunnel_say(controller.tunnel, OB_NOTE_STOP, NULL, 0);
    else if (controller.started.port == 0)
        send_start();
}

static void fail(const ob_error *error)
{
    if (controller.started.port == 0)
        give_up(error);
    if (error->status == OB_DENIED && !controller.was_denied && controller.is_tunnel_used && controller.stop_by == 0)
        ob_log("%s", error->message);
    controller.was_denied = error->status == OB_DENIED;
    drop_next();
    if (error->status == OB_CLOSED)
        note_server_gone(error->message, strlen(error->message));
}

static void dial(void)
{
    controller.next_since = ob_now();
    if ((controller.next = ob_remote_shell_start(&controller.how)) == NULL)
        fail(&(ob_error){OB_SYSTEM, "cannot start a process; raise the process and descriptor limits"});
}

static void begin_stopping(void)
{
    if (controller.stop_by != 0)
        return;
    controller.stop_by = ob_now() + STOP_PATIENCE;
    controller.redial_at = 0;
    if (controller.tunnel != NULL)
        ob_tunnel_say(controller.tunnel, OB_NOTE_STOP, NULL, 0);
    else if (controller.started.port == 0)
        leave();
    check_in(0);
}

/* A login that needs a password cannot be repeated, but the server's own port may answer. */
static bool stop_directly(void)
{
    ob_dialing dialing = {.server = &controller.direct,
                          .settings = &(ob_link_settings){0},
                          .key = &controller.start->key,
                          .key_origin = "--via",
                          .request = OB_REQUEST_STOP,
                          .deadline = ob_now() + DIRECT_PATIENCE};
    return controller.how.plan->wants_direct && ob_dialing_ask(&dialing, 0) == OB_OK;
}

/* The server would wait out its grace, so we try for that long, and hold nothing of the job's meanwhile. */
static void linger_or_leave(void)
{
    const ob_backend *backend = controller.how.plan->backend;
    if (controller.is_lingering || controller.must_not_linger || !backend->can_redial)
        leave();
    controller.is_lingering = true;
    controller.stop_by = ob_now() + controller.start->grace;
    event_del(controller.commanded);
    shutdown(OB_CONTROL_FD, SHUT_RDWR);
    dup2(STDOUT_FILENO, STDERR_FILENO);
}

static void redial(void)
{
    const ob_plan *plan = controller.how.plan;
    if (controller.is_lingering && plan->backend->clean_up != NULL && plan->backend->clean_up(plan))
        _exit(EXIT_SUCCESS);
    dial();
}

/* Does whatever is due. */
static void check(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events, (void)argument;
    if (controller.followed.job.text[0] != '\0' && controller.stop_by == 0 && !ob_followed_lives(&controller.followed))
        begin_stopping();
    if (controller.stop_by != 0 && controller.server_has_gone)
        leave();
    if (controller.stop_by != 0 && ob_now() > controller.stop_by)
        linger_or_leave();
    if (controller.followed.job.text[0] != '\0' && controller.followed.owner == 0 && !controller.is_lingering)
        check_in(SHORTEST_PAUSE);
    if (controller.server_has_gone) {
        drop_tunnel(2 * OB_SECOND);
        event_add(controller.listening, NULL);
    } else if (controller.started.port != 0 && controller.how.plan->backend->can_redial) {
        bool is_cut = controller.tunnel == NULL || controller.silent_beats >= SILENT_BEATS;
        if (is_cut && controller.stop_by != 0 && !controller.has_tried_direct && stop_directly())
            leave();
        controller.has_tried_direct |= is_cut && controller.stop_by != 0;
        if (controller.next != NULL && ob_now() - controller.next_since > REDIAL_PATIENCE)
            drop_next();
        else if (controller.next == NULL && is_cut && ob_now() + 10 * OB_MILLISECOND >= controller.redial_at)
            redial();
    }
}

static void beat(evutil_socket_t fd, short events, void *argument)
{
    if (controller.tunnel != NULL)
        controller.silent_beats = ob_tunnel_beat(controller.tunnel);
    check(fd, events, argument);
}

static void obey(evutil_socket_t fd, short events, void *argument)
{
    (void)events, (void)argument;
    ob_job_name job = {0};
    bool has_ended = ob_fd_receive(fd, &job, sizeof job, ob_now() + OB_SECOND) != OB_OK;
    if (has_ended)
        event_del(controller.commanded);
    if (job.text[0] != '\0')
        controller.followed.job = job;
    else if (!has_ended || controller.followed.job.text[0] == '\0')
        begin_stopping();
}

static void handle_signal(evutil_socket_t number, short events, void *argument)
{
    (void)number, (void)events, (void)argument;
    if (controller.is_lingering)
        leave();
    controller.must_not_linger = true;
    begin_stopping();
}

static _Noreturn void hold(ob_program *program)
{
    const ob_plan *plan = controller.how.plan;
    struct event_base *loop = controller.how.loop = event_base_new();
    ob_error error;
    int listener = -1;
    controller.address = (ob_address){.host = "127.0.0.1"};
    ob_status status = ob_tcp_listen(&controller.address, &(ob_link_settings){0}, &listener, &error);
    if (loop == NULL || (controller.listening = event_new(loop, listener, EV_READ | EV_PERSIST, admit, NULL)) == NULL ||
        (controller.commanded = event_new(loop, OB_CONTROL_FD, EV_READ | EV_PERSIST, obey, NULL)) == NULL ||
        (controller.check = evtimer_new(loop, check, NULL)) == NULL)
        _exit(EXIT_FAILURE);
    event_add(controller.commanded, NULL);
    event_add(evsignal_new(loop, SIGTERM, handle_signal, NULL), NULL);
    event_add(event_new(loop, -1, EV_PERSIST, beat, NULL), &(struct timeval){.tv_sec = OB_TUNNEL_BEAT_SECONDS});
    if ((controller.followed.owner_fd = ob_process_open(controller.followed.owner)) >= 0)
        event_base_once(loop, controller.followed.owner_fd, EV_READ, check, NULL, NULL);
    if (status != OB_OK || ob_program_load(program, &error) != OB_OK ||
        (plan->backend->prepare != NULL && plan->backend->prepare(plan, OB_CONTROL_FD, &error) != OB_OK))
        give_up(&error);
    dial();
    event_base_dispatch(loop);
    leave();
}

int ob_controller_start(const ob_plan *plan, const ob_start_note *start)
{
    static ob_program program;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) != 0)
        return -1;
    controller.how = (ob_remote_shell_options){
        .plan = plan, .program = &program, .terminal_group = getpgrp(), .ready = take_over, .fail = fail};
    controller.start = start;
    controller.followed.owner = getpid();
    int forked = ob_fork_orphan(false); /* ssh may need the terminal */
    if (forked == 0) {
        ob_background_enter(ends[1]);
        hold(&program);
    }
    int cause = errno;
    close(ends[1]);
    if (forked < 0)
        close(ends[0]);
    errno = cause;
    return forked < 0 ? -1 : ob_fd_above_stdio(ends[0]);
}
