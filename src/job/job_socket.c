#include "job/job_socket.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"

/* A note follows its connection at once, unless its sender has been stopped. */
#define NOTE_PATIENCE OB_SECOND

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

static bool is_same_user(int fd)
{
    struct ucred peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 && peer.uid == geteuid();
}

int ob_job_socket_listen(ob_job_name *name)
{
    uint64_t random;
    if (getentropy(&random, sizeof random) != 0)
        return -1;
    snprintf(name->text, sizeof name->text, "outboard-job-%016" PRIx64, random);
    struct sockaddr_un address;
    socklen_t size = make_address(name->text, &address);
    int fd = open_socket();
    return keep_if(fd >= 0 && bind(fd, (struct sockaddr *)&address, size) == 0 && listen(fd, SOMAXCONN) == 0, fd);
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

bool ob_job_socket_receive(int socket, ob_job_note *note, int *attached)
{
    ob_fd_poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, ob_now() + NOTE_PATIENCE);
    bool whole = ob_fd_receive_note(socket, note, sizeof *note, attached);
    note->pass.server.host[OB_MAX_HOST - 1] = '\0';
    return whole;
}
