/* `outboard restart`: asks a server on this machine to restart, and waits for the outcome. */
#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/quantity.h"
#include "cli/options/commands.h"
#include "cli/options/options.h"
#include "supervisor/restart_request.h"

/* Another restart may come first, and its rehearsal may take a minute. */
#define PATIENCE (80 * OB_SECOND)

/* Two signals that are pending at once count as one. */
#define REPEAT_INTERVAL (200 * OB_MILLISECOND)

typedef struct process_file {
    char text[4096];
} process_file;

static process_file read_about(pid_t process, const char *name)
{
    char path[64];
    process_file file = {""};
    snprintf(path, sizeof path, "/proc/%d/%s", process, name);
    ob_fd_read_file(path, file.text, sizeof file.text - 2);
    return file;
}

/* Of a line in /proc/PID/status. */
static uint64_t read_figure(const process_file *status, const char *label, int base)
{
    const char *line = strstr(status->text, label);
    return line != NULL ? strtoull(line + strlen(label), NULL, base) : 0;
}

static bool is_server(pid_t process)
{
    process_file words = read_about(process, "cmdline");
    const char *name = strrchr(words.text, '/') != NULL ? strrchr(words.text, '/') + 1 : words.text;
    return strncmp(name, "outboard", strlen("outboard")) == 0 && strcmp(name + strlen(name) + 1, "serve") == 0;
}

/* A child looks like its server until it has been executed. */
static bool is_own_server(pid_t process)
{
    if (!is_server(process))
        return false;
    process_file status = read_about(process, "status");
    return (geteuid() == 0 || read_figure(&status, "\nUid:", 10) == geteuid()) &&
           !is_server((pid_t)read_figure(&status, "\nPPid:", 10));
}

static ob_status find_server(pid_t *server, ob_error *error)
{
    char listed[200] = "";
    size_t count = 0;
    DIR *listing = opendir("/proc");
    for (const struct dirent *each; listing != NULL && (each = readdir(listing)) != NULL;) {
        uint64_t process;
        if (!ob_parse_count(each->d_name, INT32_MAX, &process) || !is_own_server((pid_t)process))
            continue;
        *server = (pid_t)process;
        snprintf(listed + strlen(listed), sizeof listed - strlen(listed), "%s%d", count++ > 0 ? ", " : "", *server);
    }
    if (listing != NULL)
        closedir(listing);
    if (count == 0)
        return ob_error_set(error, OB_UNREACHABLE, "this user runs no `outboard serve` here; run this as the server's");
    if (count > 1)
        return ob_error_set(error, OB_INVALID, "%zu servers run here; give the process id of one: %s", count, listed);
    return OB_OK;
}

static bool has_signal(const process_file *status, const char *label)
{
    return (read_figure(status, label, 16) >> (OB_RESTART_SIGNAL - 1) & 1) != 0;
}

/* The signal would end a release that does not catch it. One in mid-restart only blocks it. */
static ob_status send_request(pid_t server, uint32_t number, ob_error *error)
{
    process_file status = read_about(server, "status");
    bool catches = has_signal(&status, "\nSigCgt:");
    if (!catches && has_signal(&status, "\nSigBlk:"))
        return OB_OK;
    if (!is_server(server))
        return ob_error_set(error, OB_UNREACHABLE, "process %d is not an `outboard serve`", server);
    if (!catches)
        return ob_error_set(error, OB_VERSION,
                            "the server is of a release that cannot restart in place, and goes on as before; stop it "
                            "when its sessions have ended, and start it again");
    if (sigqueue(server, OB_RESTART_SIGNAL, (union sigval){.sival_int = (int)number}) != 0)
        return ob_error_set(error, OB_DENIED, "cannot signal process %d (%s); run this as the server's user", server,
                            strerror(errno));
    return OB_OK;
}

/* Anyone may connect to an abstract socket. */
static int accept_from(pid_t server, int listener)
{
    struct ucred peer;
    int socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (socket < 0 ||
        (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 && peer.pid == server))
        return socket;
    close(socket);
    return -1;
}

static ob_status reach(pid_t server, int *connection, ob_error *error)
{
    uint32_t number;
    struct sockaddr_un address;
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    ob_status status = OB_OK;
    if (listener < 0 || getentropy(&number, sizeof number) != 0 ||
        bind(listener, (struct sockaddr *)&address, ob_restart_address(number, &address)) != 0 ||
        listen(listener, SOMAXCONN) != 0)
        status = ob_error_set(error, OB_SYSTEM, "cannot make a socket (%s); raise the limits", strerror(errno));
    for (int64_t deadline = ob_now() + PATIENCE;
         status == OB_OK && (*connection = accept_from(server, listener)) < 0;) {
        status = ob_now() < deadline
                     ? send_request(server, number, error)
                     : ob_error_set(error, OB_TIMED_OUT, "the server did not answer; run this in its own container");
        if (status == OB_OK)
            ob_fd_poll(&(struct pollfd){listener, POLLIN, 0}, 1, ob_now() + REPEAT_INTERVAL);
    }
    if (listener >= 0)
        close(listener);
    return status;
}

static ob_status choose_server(char **operands, pid_t *server, ob_error *error)
{
    uint64_t process;
    if (operands[0] == NULL)
        return find_server(server, error);
    if (operands[1] != NULL || !ob_parse_count(operands[0], INT32_MAX, &process) || process == 0)
        return ob_error_set(error, OB_INVALID, "unexpected \"%.100s\"; give the process id of one `outboard serve`",
                            operands[operands[1] != NULL]);
    *server = (pid_t)process;
    return OB_OK;
}

int ob_command_restart(char **arguments)
{
    char **operands = ob_options_parse_mixed(
        &(ob_usage){"restart", "[PID]",
                    "Restarts this machine's server with the installed release and the current settings. Its sessions "
                    "go on."},
        arguments);
    ob_error error;
    pid_t server = 0;
    int connection = -1;
    if (choose_server(operands, &server, &error) != OB_OK || reach(server, &connection, &error) != OB_OK)
        return ob_exit_status_for(&error);
    char answer[OB_LOG_MAX_TEXT + 1] = "";
    ob_fd_read(connection, answer, sizeof answer - 1);
    close(connection);
    ob_log("%s", answer[0] != '\0' ? answer + 1 : "the server ended during the restart; see its log");
    return answer[0] == OB_RESTART_DONE ? EXIT_SUCCESS : EXIT_FAILURE;
}
