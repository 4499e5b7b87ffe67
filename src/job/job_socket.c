#include "job/job_socket.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "job/environment.h"

/* A note follows its connection at once, unless its sender has been stopped. */
#define NOTE_PATIENCE OB_SECOND
#define SETTINGS_PATIENCE (5 * OB_SECOND)

enum { DEEPEST_NESTING = 4, MOST_ANCESTORS = 256, MOST_SETTINGS = 1 << 20 };

static socklen_t make_address(const char *name, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    size_t length = strnlen(name, sizeof(ob_job_name));
    memcpy(address->sun_path + 1, name, length);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
}

static int open_socket(void)
{
    return ob_fd_above_stdio(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

static int keep_if(bool wanted, int fd)
{
    if (!wanted && fd >= 0)
        close(fd);
    return wanted ? fd : -1;
}

static bool read_peer(int fd, struct ucred *peer)
{
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, peer, &(socklen_t){sizeof *peer}) == 0;
}

static bool is_same_user(int fd)
{
    struct ucred peer;
    return read_peer(fd, &peer) && peer.uid == geteuid();
}

pid_t ob_job_socket_peer(int socket)
{
    struct ucred peer;
    return read_peer(socket, &peer) ? peer.pid : 0;
}

static int listen_as(const ob_job_name *name)
{
    struct sockaddr_un address;
    socklen_t size = make_address(name->text, &address);
    int fd = open_socket();
    return keep_if(fd >= 0 && bind(fd, (struct sockaddr *)&address, size) == 0 && listen(fd, SOMAXCONN) == 0, fd);
}

int ob_job_socket_listen(ob_job_name *name)
{
    uint64_t random;
    if (getentropy(&random, sizeof random) != 0)
        return -1;
    snprintf(name->text, sizeof name->text, "outboard-job-%016" PRIx64, random);
    return listen_as(name);
}

int ob_job_socket_accept(int listener)
{
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    return keep_if(fd >= 0 && is_same_user(fd), fd);
}

int ob_job_socket_connect(const char *name)
{
    struct sockaddr_un address;
    socklen_t size = make_address(name, &address);
    int fd = open_socket();
    return keep_if(fd >= 0 && connect(fd, (struct sockaddr *)&address, size) == 0 && is_same_user(fd), fd);
}

bool ob_job_socket_send(int socket, const ob_job_note *note, int attached)
{
    return ob_fd_send_note(socket, note, sizeof *note, attached);
}

static bool await_note(int socket)
{
    return ob_fd_poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, ob_now() + NOTE_PATIENCE) > 0;
}

bool ob_job_socket_receive(int socket, ob_job_note *note, int *attached)
{
    await_note(socket);
    bool whole = ob_fd_receive_note(socket, note, sizeof *note, attached);
    note->pass.server.host[OB_MAX_HOST - 1] = '\0';
    return whole;
}

bool ob_job_socket_receive_remark(int socket, char text[OB_JOB_MAX_REMARK])
{
    uint32_t kind = 0;
    if (!await_note(socket) || recv(socket, &kind, sizeof kind, MSG_PEEK) != sizeof kind || kind != OB_JOB_REMARK)
        return false;
    memset(text, 0, OB_JOB_MAX_REMARK);
    return recv(socket, &kind, sizeof kind, 0) > 0 && recv(socket, text, OB_JOB_MAX_REMARK - 1, 0) > 0;
}

void ob_job_socket_announce_end(const char *name)
{
    int socket = ob_job_socket_connect(name);
    if (socket < 0)
        return;
    if (ob_job_socket_send(socket, &(ob_job_note){.kind = OB_JOB_ENDING}, -1))
        await_note(socket);
    close(socket);
}

/* ---- For descendants ---- */

/* One `outboard run` may become another, and so own several jobs. The deepest is the latest. */
static ob_job_name name_after(pid_t owner, unsigned depth)
{
    ob_job_name name;
    snprintf(name.text, sizeof name.text, "outboard-job-of-%d-%u", owner, depth);
    return name;
}

/* Zero if there is none. */
static pid_t parent_of(pid_t process)
{
    char path[32], fields[256] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", process);
    const char *name_end =
        ob_fd_read_file(path, fields, sizeof fields - sizeof ") S ") > 0 ? strrchr(fields, ')') : NULL;
    return name_end != NULL ? (pid_t)strtol(name_end + strlen(") S "), NULL, 10) : 0;
}

int ob_job_socket_listen_for_descendants(void)
{
    int listener = -1;
    for (unsigned depth = 0; listener < 0 && depth < DEEPEST_NESTING; depth++) {
        ob_job_name name = name_after(getpid(), depth);
        listener = listen_as(&name);
    }
    return listener;
}

/* The variables may hold the key, and a confined worker on this machine may be the same user. */
void ob_job_socket_give_settings(int listener, pid_t owner)
{
    int socket = ob_job_socket_accept(listener);
    if (socket < 0)
        return;
    pid_t asker = ob_job_socket_peer(socket);
    for (int i = 0; i < MOST_ANCESTORS && asker > 0 && asker != owner; i++)
        asker = parent_of(asker);
    int64_t deadline = ob_now() + NOTE_PATIENCE;
    for (char **entry = environ; asker == owner && *entry != NULL; entry++) {
        if (strncmp(*entry, OB_ENV_PREFIX, strlen(OB_ENV_PREFIX)) == 0)
            ob_fd_send(socket, *entry, strlen(*entry) + 1, deadline);
    }
    close(socket);
}

static bool receive_settings(int socket, ob_buffer *entries)
{
    int64_t deadline = ob_now() + SETTINGS_PATIENCE;
    ob_status status = OB_OK;
    for (uint8_t byte, *to;
         entries->size < MOST_SETTINGS && (status = ob_fd_receive(socket, &byte, 1, deadline)) == OB_OK; *to = byte) {
        if ((to = ob_buffer_extend(entries, 1)) == NULL)
            return false;
    }
    return status == OB_CLOSED && entries->size > 0;
}

/* Anyone could take such a name, so the one who listens must be the ancestor itself. */
bool ob_job_socket_fetch_settings(ob_buffer *entries)
{
    pid_t ancestor = getpid();
    for (int i = 0; i < MOST_ANCESTORS && ancestor > 0; i++, ancestor = parent_of(ancestor)) {
        for (unsigned depth = DEEPEST_NESTING; depth-- > 0;) {
            int socket = ob_job_socket_connect(name_after(ancestor, depth).text);
            if ((socket = keep_if(socket >= 0 && ob_job_socket_peer(socket) == ancestor, socket)) < 0)
                continue;
            bool is_received = receive_settings(socket, entries);
            close(socket);
            return is_received;
        }
    }
    return false;
}
