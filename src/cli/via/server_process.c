#include "cli/via/server_process.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "job/environment.h"
#include "job/key.h"
#include "link/tcp/tcp.h"
#include "supervisor/process/spawn.h"

#define STOP_PATIENCE (8 * OB_SECOND)
#define LOCAL_PATIENCE (5 * OB_SECOND)
enum { PORT_FD = STDERR_FILENO + 1 };

static struct {
    pid_t pid;
    ob_address address;
    char last_line[512]; /* of its log */
    void (*started)(const ob_address *address);
    void (*ended)(const char *why);
} served;

/* The address by which the client came, rather than every one that this machine has. */
static void find_facing_address(bool is_step, char *address, size_t capacity)
{
    const char *ssh = ob_environment_get("SSH_CONNECTION"), *srun = ob_environment_get("SLURM_LAUNCH_NODE_IPADDR");
    struct addrinfo *client, hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_DGRAM};
    if (!is_step && ssh != NULL)
        sscanf(ssh, "%*s %*s %63s", address);
    if (!is_step || srun == NULL || getaddrinfo(srun, "9", &hints, &client) != 0)
        return;
    struct sockaddr_storage own;
    socklen_t size = sizeof own;
    int probe = socket(client->ai_family, SOCK_DGRAM, 0); /* connecting it picks a route, and sends nothing */
    if (probe >= 0 && connect(probe, client->ai_addr, client->ai_addrlen) == 0 &&
        getsockname(probe, (struct sockaddr *)&own, &size) == 0)
        getnameinfo((struct sockaddr *)&own, size, address, (socklen_t)capacity, NULL, 0, NI_NUMERICHOST);
    if (probe >= 0)
        close(probe);
    freeaddrinfo(client);
}

static void read_log(evutil_socket_t fd, short events, void *argument)
{
    (void)events, (void)argument;
    char text[4096];
    ssize_t size = read(fd, text, sizeof text - 1);
    if (size == 0)
        served.ended(served.last_line[0] != '\0' ? served.last_line : "it ended without a word");
    while (size > 0 && text[size - 1] == '\n')
        size--;
    if (size <= 0)
        return;
    text[size] = '\0';
    const char *line = strrchr(text, '\n') != NULL ? strrchr(text, '\n') + 1 : text, *prefix = "outboard: ";
    snprintf(served.last_line, sizeof served.last_line, "%.500s",
             line + (strncmp(line, prefix, strlen(prefix)) == 0 ? strlen(prefix) : 0));
}

static void read_port(evutil_socket_t fd, short events, void *argument)
{
    (void)events, (void)argument;
    char text[16] = "";
    if (read(fd, text, sizeof text - 1) <= 0)
        return; /* its log says why */
    served.address.port = (uint16_t)strtoul(text, NULL, 10);
    served.started(&served.address);
}

/* The user's own settings are for a server that stays, and may name its ports. */
static _Noreturn void become_server(const ob_start_note *start, const char *options, const char *end)
{
    ob_words command = {0};
    OB_WORDS_ADD(&command, "outboard", "serve", "--settings=/dev/null", "--cache-as=via"); /* its key is new */
    for (; options < end && memchr(options, '\0', (size_t)(end - options)) != NULL; options += strlen(options) + 1)
        OB_WORDS_ADD(&command, options);
    ob_words_format(&command, "--listen=%s", ob_address_format(&served.address).text);
    ob_words_format(&command, "--port-file=/proc/self/fd/%d", PORT_FD);
    setenv(OB_ENV_KEY, ob_key_format(&start->key).text, 1);
    setenv(OB_ENV_ONE_JOB, "1", 1);
    char self[PATH_MAX];
    execv(realpath("/proc/self/exe", self) != NULL ? self : "/proc/self/exe", command.list);
    ob_log("cannot start the server (%s); mount /proc", strerror(errno));
    _exit(EXIT_FAILURE);
}

void ob_server_process_start(struct event_base *loop, const ob_start_note *start, size_t size, bool is_step,
                             void (*started)(const ob_address *address), void (*ended)(const char *why))
{
    served.started = started;
    served.ended = ended;
    served.address = (ob_address){.host = "127.0.0.1", .port = (uint16_t)start->port};
    if (start->wants_direct)
        find_facing_address(is_step, served.address.host, sizeof served.address.host);
    int log[2], port[2];
    pid_t parent = getpid();
    if (pipe2(log, O_CLOEXEC) != 0 || pipe2(port, O_CLOEXEC) != 0 || (served.pid = fork()) < 0) {
        ended(strerror(errno));
        return;
    }
    if (served.pid == 0) {
        if (!ob_die_with_parent(parent) || dup2(log[1], STDERR_FILENO) < 0 || dup2(port[1], PORT_FD) < 0)
            _exit(EXIT_FAILURE);
        ob_fd_close_from(PORT_FD + 1);
        become_server(start, (const char *)(start + 1), (const char *)start + size);
    }
    close(log[1]);
    close(port[1]);
    event_add(event_new(loop, log[0], EV_READ | EV_PERSIST, read_log, NULL), NULL);
    event_base_once(loop, port[0], EV_READ, read_port, NULL, NULL);
}

int ob_server_process_dial(void)
{
    int socket;
    return ob_tcp_dial(&served.address, "", &(ob_link_settings){0}, ob_now() + LOCAL_PATIENCE, &socket, NULL) == OB_OK
               ? socket
               : -1;
}

static void read_about(const char *process, const char *file, char *text, size_t capacity)
{
    char path[96];
    snprintf(path, sizeof path, "/proc/%.10s/task/%.10s/%s", process, process, file);
    ptrdiff_t size = ob_fd_read_file(path, text, capacity - 1);
    text[size > 0 ? size : 0] = '\0';
}

/* Its other children, such as a spare worker, hold no session. */
bool ob_server_process_has_workers(void)
{
    char server[16], children[4096], name[32] = "";
    snprintf(server, sizeof server, "%d", served.pid);
    read_about(server, "children", children, sizeof children);
    for (char *rest = children, *child; (child = strsep(&rest, " ")) != NULL;) {
        read_about(child, "comm", name, sizeof name);
        if (strcmp(name, "outboard-worker\n") == 0)
            return true;
    }
    return false;
}

void ob_server_process_drain(void)
{
    kill(served.pid, SIGTERM);
}

void ob_server_process_stop(void)
{
    int64_t deadline = ob_now() + STOP_PATIENCE;
    if (served.pid > 0)
        kill(served.pid, SIGINT); /* SIGTERM would wait for the sessions */
    while (served.pid > 0 && waitpid(served.pid, NULL, WNOHANG) == 0 && ob_now() < deadline)
        ob_fd_poll(NULL, 0, ob_now() + 5 * OB_MILLISECOND);
}
