/* The child that runs the server's nvidia-smi for a client. */
#include "protocol/smi.h"

#include <errno.h>
#include <fcntl.h>
#include <pty.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "supervisor/child/child.h"
#include "supervisor/child/smi_queries.h"
#include "supervisor/process/spawn.h"

enum { EXIT_BAD_ARGUMENT = 2, EXIT_NOT_RUN = 127, EXIT_SIGNAL_BASE = 128 };
enum { OUT, ERR, STREAMS };

/* The end of the output usually says that the program has ended, but something it started may hold the pipes open. */
#define EXIT_CHECK_INTERVAL (200 * OB_MILLISECOND)

static void tell(ob_link *link, uint8_t kind, const void *bytes, size_t size)
{
    if (ob_link_send(link, (struct iovec[]){{&kind, 1}, {(void *)bytes, size}}, 2) != OB_OK)
        _exit(EXIT_SUCCESS);
}

static _Noreturn void finish(ob_link *link, uint8_t exit_status)
{
    tell(link, OB_SMI_EXIT, &exit_status, 1);
    ob_link_close(link);
    _exit(EXIT_SUCCESS);
}

static _Noreturn void refuse(ob_link *link, uint8_t exit_status, const ob_error *why)
{
    tell(link, OB_SMI_PROBLEM, why->message, strlen(why->message));
    finish(link, exit_status);
}

/* `arguments` has room for OB_SMI_MAX_ARGUMENTS and a null. */
static ob_status receive_query(ob_link *link, char **arguments, bool *on_terminal, ob_error *error)
{
    static char request[OB_SMI_MAX_MESSAGE];
    size_t size;
    if (ob_link_receive(link, request, sizeof request, &size) != OB_OK || size == 0 ||
        (request[0] != OB_SMI_RUN && request[0] != OB_SMI_RUN_ON_TERMINAL) || (size > 1 && request[size - 1] != '\0'))
        return ob_error_set(error, OB_INVALID, "the nvidia-smi request is malformed; use one version on both machines");
    *on_terminal = request[0] == OB_SMI_RUN_ON_TERMINAL;

    size_t count = 0;
    for (char *next = request + 1; next < request + size; next += strlen(next) + 1) {
        if (count == OB_SMI_MAX_ARGUMENTS)
            return ob_error_set(error, OB_INVALID, "nvidia-smi takes at most %d arguments here; give fewer",
                                OB_SMI_MAX_ARGUMENTS);
        arguments[count++] = next;
    }
    arguments[count] = NULL;
    const char *refused = ob_smi_first_refused(arguments);
    if (refused != NULL)
        return ob_error_set(error, OB_DENIED,
                            "nvidia-smi runs on the server for queries only, and \"%.100s\" is not part of a known "
                            "one; log in to the server to change settings, and use > to save output",
                            refused);
    return OB_OK;
}

static bool open_stream(bool terminal, int ends[2])
{
    struct termios raw = {0};
    cfmakeraw(&raw);
    if (!terminal || openpty(&ends[0], &ends[1], NULL, &raw, NULL) != 0)
        return pipe2(ends, O_CLOEXEC) == 0;
    return fcntl(ends[0], F_SETFD, FD_CLOEXEC) == 0 && fcntl(ends[1], F_SETFD, FD_CLOEXEC) == 0;
}

/* Returns -1 with errno set if it could not be executed. The supervisor ends it along with this process's group. */
static pid_t start(char **command, bool on_terminal, struct pollfd streams[STREAMS])
{
    int out[2], err[2], failure[2];
    if (!open_stream(on_terminal, out) || !open_stream(false, err) || !open_stream(false, failure))
        return -1;
    pid_t parent = getpid();
    pid_t child = fork();
    if (child == 0) {
        if (ob_die_with_parent(parent) && dup2(out[1], STDOUT_FILENO) >= 0 && dup2(err[1], STDERR_FILENO) >= 0)
            execvp(command[0], command);
        ob_fd_write(failure[1], &(int){errno}, sizeof(int));
        _exit(EXIT_NOT_RUN);
    }
    int cause = errno;
    close(out[1]);
    close(err[1]);
    close(failure[1]);
    streams[OUT] = (struct pollfd){.fd = out[0], .events = POLLIN};
    streams[ERR] = (struct pollfd){.fd = err[0], .events = POLLIN};
    bool executed = child > 0 && ob_fd_read(failure[0], &cause, sizeof cause) == 0;
    errno = cause;
    return executed ? child : -1;
}

static void relay_chunk(ob_link *link, uint8_t kind, struct pollfd *stream)
{
    char chunk[OB_SMI_MAX_MESSAGE - 1];
    if (stream->revents == 0)
        return;
    ssize_t size = read(stream->fd, chunk, sizeof chunk);
    if (size > 0)
        tell(link, kind, chunk, (size_t)size);
    else if (size == 0 || errno != EINTR)
        stream->fd = -1;
}

/* Returns the child's wait status. */
static int relay_output(ob_link *link, pid_t child, struct pollfd streams[STREAMS])
{
    int status = 0;
    bool ended = false;
    while (streams[OUT].fd >= 0 || streams[ERR].fd >= 0) {
        if (ob_fd_poll(streams, STREAMS, ended ? 0 : ob_now() + EXIT_CHECK_INTERVAL) > 0) {
            relay_chunk(link, OB_SMI_STDOUT, &streams[OUT]);
            relay_chunk(link, OB_SMI_STDERR, &streams[ERR]);
        } else if (ended) {
            break;
        } else {
            ended = waitpid(child, &status, WNOHANG) == child;
        }
    }
    if (!ended)
        waitpid(child, &status, 0);
    return status;
}

void ob_child_serve_smi(ob_link *link)
{
    char *command[1 + OB_SMI_MAX_ARGUMENTS + 2 + 1] = {"nvidia-smi"};
    bool on_terminal = false;
    ob_error error;
    if (receive_query(link, command + 1, &on_terminal, &error) != OB_OK ||
        ob_smi_keep_to(&ob_worker_config_get()->gpus, command + 1, &error) != OB_OK)
        refuse(link, EXIT_BAD_ARGUMENT, &error);

    struct pollfd streams[STREAMS];
    pid_t child = start(command, on_terminal, streams);
    if (child < 0) {
        ob_error_set(&error, OB_SYSTEM, "the server cannot run nvidia-smi (%s); put it on the PATH of `outboard serve`",
                     strerror(errno));
        refuse(link, EXIT_NOT_RUN, &error);
    }
    int status = relay_output(link, child, streams);
    finish(link, WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_SIGNAL_BASE + WTERMSIG(status));
}
