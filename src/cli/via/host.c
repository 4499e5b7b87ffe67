/* The far end of `--via`. The host runs `outboard serve` for one job, and is the tunnel's end. It stops the server when
 * the controller says so, or when nobody has come for the grace. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "cli/options/commands.h"
#include "cli/options/options.h"
#include "cli/via/backend.h"
#include "cli/via/server_process.h"
#include "job/environment.h"

#define LIFELINE_PATIENCE (5 * OB_SECOND)

static struct {
    struct event_base *loop;
    ob_tunnel *tunnel;
    int tunnel_source; /* closing it lets the process go that brought the tunnel; -1 if we are that process */
    ob_job_name name;
    bool has_server;
    bool has_standby, is_draining; /* with a standby, the first SIGTERM lets the sessions move there */
    int64_t grace, last_heard;
} host = {.tunnel_source = -1, .grace = 600 * OB_SECOND};

static _Noreturn void finish(const char *why)
{
    ob_server_process_stop();
    if (host.tunnel != NULL)
        ob_tunnel_say(host.tunnel, OB_NOTE_STOPPED, why, strlen(why));
    _exit(EXIT_SUCCESS);
}

static void report_start(const ob_address *address)
{
    ob_started_note note = {.port = address->port};
    snprintf(note.name, sizeof note.name, "%s", host.name.text);
    snprintf(note.host, sizeof note.host, "%.63s", address->host);
    if (host.tunnel != NULL)
        ob_tunnel_say(host.tunnel, OB_NOTE_STARTED, &note, sizeof note);
}

static void report_end(const char *last_line)
{
    finish(host.is_draining ? strsignal(SIGTERM) : last_line);
}

static void hear(ob_note note, const void *body, size_t size)
{
    if (note == OB_NOTE_START && !host.has_server && size >= sizeof(ob_start_note)) {
        host.has_server = true;
        host.has_standby = ((const ob_start_note *)body)->has_standby != 0;
        host.grace = ((const ob_start_note *)body)->grace;
        ob_server_process_start(host.loop, body, size, host.tunnel_source < 0, report_start, report_end);
    } else if (note == OB_NOTE_STOP) {
        finish("it was told to");
    }
}

static void drop_tunnel(void)
{
    ob_tunnel_free(host.tunnel);
    host.tunnel = NULL;
    if (host.tunnel_source >= 0)
        close(host.tunnel_source);
    host.tunnel_source = -1;
}

static void lose(void)
{
    bool can_return = host.tunnel_source >= 0 && host.has_server;
    drop_tunnel();
    if (!can_return)
        finish("");
}

static void adopt(int in, int out, int tunnel_source)
{
    static const ob_tunnel_owner owner = {hear, lose, ob_server_process_dial};
    drop_tunnel();
    dprintf(out, "\n" OB_TUNNEL_MARK OB_TUNNEL_READY "\n");
    host.tunnel = ob_tunnel_new(host.loop, in, out, &owner);
    host.tunnel_source = tunnel_source;
    host.last_heard = ob_now();
}

static void admit_tunnel_source(evutil_socket_t listener, short events, void *argument)
{
    (void)events, (void)argument;
    int tunnel_source = ob_job_socket_accept(listener), in = -1, out = -1;
    ob_job_note note;
    if (tunnel_source >= 0 && ob_job_socket_receive(tunnel_source, &note, &in) &&
        ob_job_socket_receive(tunnel_source, &note, &out) && in >= 0 && out >= 0) {
        adopt(in, out, tunnel_source);
        return;
    }
    const int all[] = {tunnel_source, in, out};
    for (size_t i = 0; i < OB_COUNT(all); i++) {
        if (all[i] >= 0)
            close(all[i]);
    }
}

/* A session may be connected directly, or parked, and the server knows when to end each. */
static void beat(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events, (void)argument;
    if (host.tunnel != NULL && ob_tunnel_beat(host.tunnel) <= 2)
        host.last_heard = ob_now();
    else if (ob_now() - host.last_heard > host.grace && !ob_server_process_has_workers())
        finish("its client was away for longer than --via-grace");
}

static void handle_signal(evutil_socket_t number, short events, void *argument)
{
    (void)events, (void)argument;
    if (number != SIGTERM || !host.has_standby || host.is_draining)
        finish(strsignal(number));
    host.is_draining = true;
    ob_server_process_drain();
}

/* The pod makes the file in its first moments. */
static void hold_lifeline(void)
{
    const char *path = ob_environment_get(OB_ENV_LIFELINE);
    int64_t deadline = ob_now() + LIFELINE_PATIENCE;
    while (path != NULL && open(path, O_WRONLY | O_NONBLOCK | O_CLOEXEC) < 0 && ob_now() < deadline)
        ob_fd_poll(NULL, 0, ob_now() + 20 * OB_MILLISECOND);
}

static _Noreturn void be_host(int tunnel_source)
{
    prctl(PR_SET_NAME, "outboard-host");
    signal(SIGPIPE, SIG_IGN);
    signal(SIGCHLD, SIG_DFL);
    int in = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1),
        out = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    int listener = ob_job_socket_listen(&host.name), nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    if (in < 0 || out < 0 || listener < 0 || nothing < 0 || (host.loop = event_base_new()) == NULL) {
        ob_log("cannot host a server (%s); raise the limits on this machine", strerror(errno));
        _exit(EXIT_FAILURE);
    }
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        dup2(nothing, fd);
    hold_lifeline();
    static const int endings[] = {SIGTERM, SIGINT, SIGHUP};
    for (size_t i = 0; i < OB_COUNT(endings); i++)
        event_add(evsignal_new(host.loop, endings[i], handle_signal, NULL), NULL);
    event_add(event_new(host.loop, listener, EV_READ | EV_PERSIST, admit_tunnel_source, NULL), NULL);
    event_add(event_new(host.loop, -1, EV_PERSIST, beat, NULL), &(struct timeval){.tv_sec = OB_TUNNEL_BEAT_SECONDS});
    adopt(in, out, tunnel_source);
    event_base_dispatch(host.loop);
    finish("its event loop failed");
}

/* `outboard host stay`: be the host. `outboard host new`: start one that outlives us. `outboard host NAME`: give our
 * stdin and stdout to that one. ssh and kubectl stay connected for as long as this process does. */
int ob_command_host(char **arguments)
{
    if (arguments[0] == NULL || arguments[0][0] == '-') {
        ob_log("only `outboard run --via` starts a host; see `outboard --help`");
        return OB_EXIT_USAGE;
    }
    if (strcmp(arguments[0], "stay") == 0)
        be_host(-1);
    int ends[2];
    if (strcmp(arguments[0], "new") == 0) {
        pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
        if (child < 0) {
            ob_log("cannot start a process (%s); raise the limit", strerror(errno));
            return EXIT_FAILURE;
        }
        close(ends[child == 0 ? 0 : 1]);
        if (child == 0) {
            setsid();
            be_host(ends[1]);
        }
    } else if ((ends[0] = ob_job_socket_connect(arguments[0])) < 0) {
        puts("\n" OB_TUNNEL_MARK OB_TUNNEL_GONE);
        return EXIT_FAILURE;
    } else if (!ob_job_socket_send(ends[0], &(ob_job_note){0}, STDIN_FILENO) ||
               !ob_job_socket_send(ends[0], &(ob_job_note){0}, STDOUT_FILENO)) {
        return EXIT_FAILURE;
    }
    ob_fd_poll(&(struct pollfd){.fd = ends[0], .events = POLLIN}, 1, OB_NO_DEADLINE);
    return EXIT_SUCCESS;
}
