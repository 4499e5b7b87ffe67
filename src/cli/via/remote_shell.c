#include "cli/via/remote_shell.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "cli/via/tunnel.h"
#include "job/environment.h"

#define CANCEL_PATIENCE (10 * OB_SECOND)
enum { PIPE_SIZE = 256 << 10 };

typedef struct line {
    char text[400];
    size_t length;
} line;

struct ob_remote_shell {
    ob_remote_shell_options how;
    pid_t pid;
    int in, out, complaints;
    struct event *readable, *writable, *complaining;
    line said, complaint;
    size_t sent;
    bool was_denied;
};

/* A byte at a time, because what follows the last line is the tunnel's. OB_OK, OB_AGAIN or OB_CLOSED. */
static ob_status read_line(int fd, line *into)
{
    char next;
    ssize_t size;
    while ((size = read(fd, &next, 1)) == 1 && next != '\n') {
        if (next != '\r' && into->length < sizeof into->text - 1)
            into->text[into->length++] = next;
    }
    if (size < 0 || (size == 0 && into->length == 0))
        return size < 0 && (errno == EAGAIN || errno == EINTR) ? OB_AGAIN : OB_CLOSED;
    into->text[into->length] = '\0';
    into->length = 0;
    return OB_OK;
}

static void pass_on_complaints(evutil_socket_t fd, short events, void *argument)
{
    (void)events;
    ob_remote_shell *shell = argument;
    ob_status status;
    while ((status = read_line(fd, &shell->complaint)) == OB_OK) {
        shell->was_denied |= strstr(shell->complaint.text, "Permission denied (") != NULL; /* ssh's words */
        if (shell->how.host_name == NULL && shell->complaint.text[0] != '\0')
            ob_log("%s", shell->complaint.text);
    }
    if (status == OB_CLOSED)
        event_del(shell->complaining);
}

static void send_program(evutil_socket_t fd, short events, void *argument)
{
    (void)events;
    ob_remote_shell *shell = argument;
    const ob_program *program = shell->how.program;
    ssize_t size = write(fd, (const char *)program->bytes + shell->sent, program->size - shell->sent);
    shell->sent += size > 0 ? (size_t)size : 0;
    if (shell->sent == program->size || (size < 0 && errno != EAGAIN && errno != EINTR))
        event_del(shell->writable);
}

static void explain(const ob_remote_shell *shell, const char *said, ob_error *error)
{
    const char *place = shell->how.plan->place;
    if (said == NULL && shell->was_denied && shell->how.host_name != NULL)
        ob_error_set(error, OB_DENIED,
                     "ssh cannot log in to %s again without asking; calls wait until it can, as after `ssh-add` or "
                     "`ssh-copy-id`",
                     place);
    else if (said == NULL)
        ob_error_set(error, OB_UNREACHABLE, "%s ended before a server had started on %s; see what it said above",
                     shell->how.plan->backend->program, place);
    else if (strcmp(said, OB_TUNNEL_GONE) == 0)
        ob_error_set(error, OB_CLOSED, "it was no longer there after a cut");
    else if (strncmp(said, OB_SCRIPT_MACHINE, strlen(OB_SCRIPT_MACHINE)) == 0)
        ob_error_set(
            error, OB_VERSION,
            "%s is %.50s, but this Outboard is for Linux %s; install the same release there, on the PATH or in "
            "~/.local/bin",
            place, said + strlen(OB_SCRIPT_MACHINE), shell->how.program->machine);
    else if (strcmp(said, OB_SCRIPT_NO_COPY) == 0)
        ob_error_set(error, OB_SYSTEM,
                     "cannot save a whole copy of the server in ~/.cache on %s; make room, or set XDG_CACHE_HOME there",
                     place);
    else if (strcmp(said, OB_SCRIPT_NO_START) == 0)
        ob_error_set(
            error, OB_SYSTEM,
            "the copy of the server does not run on %s; it needs a glibc as new as its build's, and a ~/.cache "
            "that is not mounted noexec",
            place);
    else
        ob_error_set(error, OB_VERSION, "the Outboard on %s is another release; install this one there", place);
}

static void stop_talking(ob_remote_shell *shell)
{
    if (shell->readable != NULL)
        event_free(shell->readable);
    if (shell->writable != NULL)
        event_free(shell->writable);
    shell->readable = shell->writable = NULL;
}

/* Lines without the mark come from the user's shell profile. */
static void read_answers(evutil_socket_t fd, short events, void *argument)
{
    ob_remote_shell *shell = argument;
    ob_status status;
    const char *said = NULL;
    while (said == NULL && (status = read_line(fd, &shell->said)) == OB_OK) {
        if (strncmp(shell->said.text, OB_TUNNEL_MARK, strlen(OB_TUNNEL_MARK)) == 0)
            said = shell->said.text + strlen(OB_TUNNEL_MARK);
    }
    if (status == OB_AGAIN)
        return;
    if (said != NULL && strcmp(said, OB_SCRIPT_SEND) == 0) {
        ob_log("copying the server to %s (%.1f MB)", shell->how.plan->place, (double)shell->how.program->size / 1e6);
        event_add(shell->writable, NULL);
        return;
    }
    stop_talking(shell);
    if (said != NULL && strcmp(said, OB_TUNNEL_READY) == 0) {
        int in = shell->in, out = shell->out;
        shell->in = shell->out = -1;
        shell->how.ready(in, out);
        return;
    }
    /* Its last words travel apart from its stdout. */
    ob_fd_poll(&(struct pollfd){.fd = shell->complaints}, 1, ob_now() + OB_SECOND);
    pass_on_complaints(shell->complaints, events, shell);
    ob_error error;
    explain(shell, said, &error);
    shell->how.fail(&error);
}

/* To ask for a password ssh must be in the terminal's process group, where signals for the program reach it too. */
static _Noreturn void become_shell(const ob_remote_shell_options *how, const int *stdio)
{
    const ob_backend *backend = how->plan->backend;
    static const int for_the_program[] = {SIGINT, SIGQUIT, SIGTSTP, SIGHUP, SIGTERM, SIGUSR1, SIGUSR2};
    sigset_t blocked;
    sigemptyset(&blocked);
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL);
    if (backend->may_prompt && how->host_name == NULL && setpgid(0, how->terminal_group) == 0) {
        for (size_t i = 0; i < OB_COUNT(for_the_program); i++)
            sigaddset(&blocked, for_the_program[i]);
    } else {
        setsid();
    }
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    prctl(PR_SET_PDEATHSIG, backend->can_redial ? SIGKILL : SIGTERM);
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        dup2(stdio[fd], fd);

    unsetenv(OB_ENV_CPUS); /* srun would carry these over, and they are about this machine */
    unsetenv(OB_ENV_UNENCRYPTED);
    if (backend->tidy_environment != NULL)
        backend->tidy_environment();
    const char *role = how->host_name != NULL ? how->host_name : backend->can_redial ? "new" : "stay";
    ob_words command = {0};
    backend->command(how->plan, ob_script_make(how->program, role).text, how->host_name != NULL, &command);
    execvp(command.list[0], command.list);
    dprintf(STDERR_FILENO, "cannot run %s (%s); install it, or put it on the PATH\n", backend->program,
            strerror(errno));
    _exit(EXIT_FAILURE);
}

ob_remote_shell *ob_remote_shell_start(const ob_remote_shell_options *how)
{
    ob_remote_shell *shell = calloc(1, sizeof *shell);
    if (shell == NULL)
        return NULL;
    int to[2] = {-1, -1}, from[2] = {-1, -1}, complaints[2] = {-1, -1};
    bool has_pipes = pipe2(to, O_CLOEXEC) == 0 && pipe2(from, O_CLOEXEC) == 0 && pipe2(complaints, O_CLOEXEC) == 0;
    const int theirs[] = {to[0], from[1], complaints[1]}, ours[] = {to[1], from[0], complaints[0]};
    *shell = (ob_remote_shell){*how, has_pipes ? fork() : -1, .in = from[0], .out = to[1], .complaints = complaints[0]};
    if (shell->pid == 0)
        become_shell(how, theirs);
    for (size_t i = 0; i < OB_COUNT(ours) && ours[i] >= 0; i++) {
        close(theirs[i]);
        fcntl(ours[i], F_SETFL, O_NONBLOCK);
        fcntl(ours[i], F_SETPIPE_SZ, PIPE_SIZE);
    }
    shell->readable = event_new(how->loop, shell->in, EV_READ | EV_PERSIST, read_answers, shell);
    shell->writable = event_new(how->loop, shell->out, EV_WRITE | EV_PERSIST, send_program, shell);
    shell->complaining = event_new(how->loop, shell->complaints, EV_READ | EV_PERSIST, pass_on_complaints, shell);
    if (shell->pid > 0 && shell->readable != NULL && shell->writable != NULL && shell->complaining != NULL &&
        event_add(shell->readable, NULL) == 0 && event_add(shell->complaining, NULL) == 0)
        return shell;
    ob_remote_shell_free(shell, 0);
    return NULL;
}

static bool has_left(pid_t pid, int64_t patience)
{
    int64_t deadline = ob_now() + patience;
    while (waitpid(pid, NULL, WNOHANG) == 0) {
        if (ob_now() >= deadline)
            return false;
        ob_fd_poll(NULL, 0, ob_now() + 5 * OB_MILLISECOND);
    }
    return true;
}

/* On SIGTERM srun cancels its job. */
static void end_process(const ob_remote_shell *shell, int64_t patience)
{
    if (has_left(shell->pid, patience) || (!shell->how.plan->backend->can_redial && kill(shell->pid, SIGTERM) == 0 &&
                                           has_left(shell->pid, CANCEL_PATIENCE)))
        return;
    kill(getpgid(shell->pid) == shell->pid ? -shell->pid : shell->pid, SIGKILL);
    has_left(shell->pid, CANCEL_PATIENCE);
}

void ob_remote_shell_free(ob_remote_shell *shell, int64_t patience)
{
    if (shell == NULL)
        return;
    stop_talking(shell);
    if (shell->out >= 0)
        close(shell->out);
    if (shell->pid > 0)
        end_process(shell, patience);
    if (shell->complaining != NULL) {
        pass_on_complaints(shell->complaints, 0, shell);
        event_free(shell->complaining);
    }
    if (shell->in >= 0)
        close(shell->in);
    if (shell->complaints >= 0)
        close(shell->complaints);
    free(shell);
}
