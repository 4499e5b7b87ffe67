/* A restart, as the running supervisor sees it. It executes its successor in its own place, so that its children stay
 * that process's. First a child rehearses: it runs the successor's whole start-up on a bequest, and changes nothing. */
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "supervisor/process/spawn.h"
#include "supervisor/restart_request.h"
#include "supervisor/state.h"

enum { REHEARSAL_SECONDS = 60, LOOK_MICROSECONDS = 2000 };

/* For handshakes under way. Newcomers wait in the listener's queue meanwhile, and give up after four seconds. */
#define HANDSHAKE_PATIENCE OB_SECOND

/* A signal that came before it was held takes this many turns of the loop to be handled. */
enum { LOOKS_FOR_SIGNALS = 2 };

typedef struct ob_restart {
    ob_supervisor *supervisor;
    struct event *asked, *rehearsal_timer, *look;
    int requests; /* a signalfd, which is not read during a restart: a second request is then the successor's */
    int asker, predecessor, successor, rehearsal_log;
    pid_t rehearsal;
    int64_t latest;
    unsigned looks;
} ob_restart;

static void close_if_open(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

static void answer(int asker, char outcome, const char *line)
{
    if (asker >= 0 && ob_fd_send(asker, &outcome, 1, 0) == OB_OK)
        ob_fd_send(asker, line, strlen(line), 0);
}

static void report_failure(int asker, const char *cause)
{
    char line[OB_LOG_MAX_TEXT];
    snprintf(line, sizeof line, "not restarted, and serving as before: %s", cause);
    ob_log_with((ob_log_fields){.event = "restart_failed"}, "warning: %s", line);
    answer(asker, OB_RESTART_FAILED, line);
}

static void release(ob_restart *restart)
{
    if (restart->rehearsal > 0)
        kill(restart->rehearsal, SIGKILL);
    restart->rehearsal = 0;
    close_if_open(&restart->asker);
    close_if_open(&restart->predecessor);
    close_if_open(&restart->successor);
    close_if_open(&restart->rehearsal_log);
}

static OB_PRINTF(2, 3) void give_up(ob_restart *restart, const char *format, ...)
{
    char cause[OB_LOG_MAX_TEXT / 2 + OB_LOG_MAX_TEXT / 4];
    va_list values;
    va_start(values, format);
    vsnprintf(cause, sizeof cause, format, values);
    va_end(values);
    report_failure(restart->asker, cause);
    release(restart);
    event_del(restart->rehearsal_timer);
    event_del(restart->look);
    event_add(restart->asked, NULL);
    ob_supervisor_pause(restart->supervisor, false);
}

/* Returns only if it cannot. */
static void execute(const ob_restart *restart, const char *command, ob_error *error)
{
    const ob_invocation *invocation = restart->supervisor->options.invocation;
    ob_bequest_draft draft;
    ob_bequest bequest;
    ob_bequest_begin(&draft);
    ob_json_add_text(&draft.json, draft.root, "program", invocation->program);
    ob_bequest_put_words(&draft, "flags", invocation->flags);
    ob_bequest_put_descriptor(&draft, draft.root, "asker", restart->asker);
    ob_bequest_put_descriptor(&draft, draft.root, "predecessor", restart->predecessor);
    ob_bequest_put_descriptor(&draft, draft.root, "successor", restart->successor);
    ob_inheritance_bequeath(restart->supervisor, &draft);
    if (ob_bequest_end(&draft, &bequest, error) != OB_OK)
        return;
    invocation->arguments[1] = (char *)command;
    ob_bequest_execute(&bequest, restart->successor, invocation->arguments, invocation->environment, NULL);
    ob_error_set(error, OB_SYSTEM, "it cannot be executed (%s)", strerror(errno));
    ob_bequest_close(&bequest, false);
}

static void look(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events;
    ob_restart *restart = argument;
    ob_supervisor *supervisor = restart->supervisor;
    if (supervisor->is_draining) {
        give_up(restart, "the server is stopping");
    } else if (++restart->looks > LOOKS_FOR_SIGNALS &&
               (!ob_handshakes_are_under_way(supervisor) || ob_now() >= restart->latest)) {
        ob_error error;
        execute(restart, "serve", &error); /* the spare worker and the probe leave when their channels close */
        give_up(restart, "%.300s: %s", supervisor->options.invocation->program, error.message);
    }
}

static const char *read_last_line(int file, char text[OB_LOG_MAX_TEXT])
{
    static const char prefix[] = "outboard: ";
    off_t end = lseek(file, 0, SEEK_END), most = OB_LOG_MAX_TEXT - 1;
    ssize_t size = pread(file, text, most, end > most ? end - most : 0);
    while (size > 0 && text[size - 1] == '\n')
        size--;
    text[size > 0 ? size : 0] = '\0';
    const char *line = strrchr(text, '\n') != NULL ? strrchr(text, '\n') + 1 : text;
    return strncmp(line, prefix, strlen(prefix)) == 0 ? line + strlen(prefix) : line;
}

bool ob_restart_reap(ob_supervisor *supervisor, pid_t child, int wait_status)
{
    ob_restart *restart = supervisor->restart;
    if (restart == NULL || child != restart->rehearsal)
        return false;
    restart->rehearsal = 0;
    event_del(restart->rehearsal_timer);
    char text[OB_LOG_MAX_TEXT];
    const char *said = read_last_line(restart->rehearsal_log, text), *program = supervisor->options.invocation->program;
    if (WIFSIGNALED(wait_status)) {
        give_up(restart, "%.300s died as it started (%s)", program, strsignal(WTERMSIG(wait_status)));
    } else if (said[0] == '\0' || strstr(said, "unknown command \"" OB_REHEARSAL_COMMAND) == said) {
        give_up(restart, "%.300s is not a release that can take over; stop the server to change to it", program);
    } else if (WEXITSTATUS(wait_status) != 0 || strcmp(said, OB_REHEARSAL_PASSED) != 0) {
        give_up(restart, "%s", said);
    } else {
        ob_supervisor_pause(supervisor, true);
        restart->looks = 0;
        restart->latest = ob_now() + HANDSHAKE_PATIENCE;
        if (event_add(restart->look, &(struct timeval){.tv_usec = LOOK_MICROSECONDS}) != 0)
            give_up(restart, "out of memory");
    }
    return true;
}

static void end_slow_rehearsal(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events;
    ob_restart *restart = argument;
    give_up(restart, "%.300s did not start within %d seconds", restart->supervisor->options.invocation->program,
            REHEARSAL_SECONDS);
}

static _Noreturn void rehearse(const ob_restart *restart)
{
    ob_error error;
    dup2(restart->rehearsal_log, STDOUT_FILENO);
    dup2(restart->rehearsal_log, STDERR_FILENO);
    execute(restart, OB_REHEARSAL_COMMAND, &error);
    dprintf(STDERR_FILENO, "%.300s: %s\n", restart->supervisor->options.invocation->program, error.message);
    _exit(EXIT_FAILURE);
}

/* The successor is opened once, so that the file which was rehearsed is the one that takes over. */
static void begin(ob_restart *restart)
{
    const char *program = restart->supervisor->options.invocation->program;
    event_del(restart->asked);
    if (restart->supervisor->is_draining)
        give_up(restart, "the server is stopping");
    else if ((restart->successor = open(program, O_PATH | O_CLOEXEC)) < 0)
        give_up(restart, "cannot open %.300s (%s); install Outboard there", program, strerror(errno));
    else if ((restart->predecessor = open("/proc/self/exe", O_PATH | O_CLOEXEC)) < 0 ||
             (restart->rehearsal_log = memfd_create("outboard-rehearsal", MFD_CLOEXEC)) < 0 ||
             event_add(restart->rehearsal_timer, &(struct timeval){.tv_sec = REHEARSAL_SECONDS}) != 0 ||
             (restart->rehearsal = ob_fork()) < 0)
        give_up(restart, "it could not start a process (%s); raise the server's limits", strerror(errno));
    else if (restart->rehearsal == 0)
        rehearse(restart);
}

static void take_request(evutil_socket_t requests, short events, void *argument)
{
    (void)events;
    ob_restart *restart = argument;
    struct signalfd_siginfo request;
    if (read(requests, &request, sizeof request) != sizeof request)
        return;
    if (request.ssi_code == SI_QUEUE) {
        struct sockaddr_un address;
        socklen_t size = ob_restart_address((uint32_t)request.ssi_int, &address);
        restart->asker = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        if (connect(restart->asker, (struct sockaddr *)&address, size) != 0) {
            close_if_open(&restart->asker); /* it has left, or has had its answer */
            return;
        }
    }
    begin(restart);
}

static void do_nothing(int number)
{
    (void)number;
}

void ob_restart_hold_requests(void)
{
    sigset_t request;
    sigemptyset(&request);
    sigaddset(&request, OB_RESTART_SIGNAL);
    sigprocmask(SIG_BLOCK, &request, NULL);
    signal(OB_RESTART_SIGNAL, do_nothing); /* by which `outboard restart` knows that it would not end this process */
}

bool ob_restart_listen(ob_supervisor *supervisor)
{
    ob_restart *restart = supervisor->restart = malloc(sizeof *restart);
    if (restart == NULL)
        return false;
    sigset_t request;
    sigemptyset(&request);
    sigaddset(&request, OB_RESTART_SIGNAL);
    int requests = signalfd(-1, &request, SFD_NONBLOCK | SFD_CLOEXEC);
    *restart = (ob_restart){.supervisor = supervisor,
                            .asked = event_new(supervisor->loop, requests, EV_READ | EV_PERSIST, take_request, restart),
                            .rehearsal_timer = evtimer_new(supervisor->loop, end_slow_rehearsal, restart),
                            .look = event_new(supervisor->loop, -1, EV_PERSIST, look, restart),
                            .requests = requests,
                            .asker = -1,
                            .predecessor = -1,
                            .successor = -1,
                            .rehearsal_log = -1};
    return requests >= 0 && restart->asked != NULL && restart->rehearsal_timer != NULL && restart->look != NULL &&
           event_add(restart->asked, NULL) == 0;
}

void ob_restart_conclude(const ob_supervisor *supervisor, const ob_bequest *bequest, const char *failure)
{
    int asker = ob_bequest_descriptor(bequest->root, "asker");
    if (failure != NULL) {
        report_failure(asker, failure);
        return;
    }
    size_t count = 0;
    const ob_session *each;
    LIST_FOREACH (each, &supervisor->sessions, entry)
        count += ob_session_is_cuda(each) && !each->is_ending;
    char line[OB_LOG_MAX_TEXT];
    snprintf(line, sizeof line, "restarted as release " OB_VERSION_STRING "; %zu session%s on", count,
             count == 1 ? " goes" : "s go");
    ob_log_with((ob_log_fields){.event = "restarted"}, "%s", line);
    answer(asker, OB_RESTART_DONE, line);
}

void ob_restart_free(ob_supervisor *supervisor)
{
    ob_restart *restart = supervisor->restart;
    if (restart == NULL)
        return;
    answer(restart->asker, OB_RESTART_FAILED, "not restarted: the server has stopped");
    release(restart);
    struct event *events[] = {restart->asked, restart->rehearsal_timer, restart->look};
    for (size_t i = 0; i < OB_COUNT(events); i++) {
        if (events[i] != NULL)
            event_free(events[i]);
    }
    close_if_open(&restart->requests);
    free(restart);
    supervisor->restart = NULL;
}
