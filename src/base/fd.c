#include "base/fd.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

int ob_fd_above_stdio(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(fd);
    return moved;
}

int ob_fd_poll(struct pollfd *fds, size_t count, int64_t deadline)
{
    for (;;) {
        int64_t left = deadline - ob_now();
        left = left > 0 ? left : 0;
        struct timespec timeout = {.tv_sec = left / OB_SECOND, .tv_nsec = left % OB_SECOND};
        int ready = ppoll(fds, count, deadline == OB_NO_DEADLINE ? NULL : &timeout, NULL);
        if (ready >= 0 || (errno != EINTR && errno != ENOMEM))
            return ready;
        if (errno == ENOMEM) /* callers would take it for a timeout, or act on the last call's events */
            nanosleep(&(struct timespec){.tv_nsec = OB_MILLISECOND}, NULL);
    }
}

static bool await(int fd, short events, int64_t deadline)
{
    return ob_fd_poll(&(struct pollfd){.fd = fd, .events = events}, 1, deadline) > 0;
}

static ob_status transfer(int socket, short direction, char *bytes, size_t size, int64_t deadline)
{
    while (size > 0) {
        ssize_t moved = direction == POLLIN ? recv(socket, bytes, size, MSG_DONTWAIT)
                                            : send(socket, bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (moved > 0) {
            bytes += moved;
            size -= (size_t)moved;
        } else if (moved == 0 || (errno != EAGAIN && errno != EINTR)) {
            return OB_CLOSED;
        } else if (!await(socket, direction, deadline)) {
            return OB_TIMED_OUT;
        }
    }
    return OB_OK;
}

ob_status ob_fd_send(int socket, const void *bytes, size_t size, int64_t deadline)
{
    ob_status status = transfer(socket, POLLOUT, (char *)bytes, size, deadline);
    int cause = errno;
    if (status == OB_CLOSED)
        shutdown(socket, SHUT_WR);
    errno = cause;
    return status;
}

ob_status ob_fd_receive(int socket, void *bytes, size_t size, int64_t deadline)
{
    return transfer(socket, POLLIN, bytes, size, deadline);
}

static bool worth_retrying(int fd, short events)
{
    return errno == EINTR || (errno == EAGAIN && await(fd, events, OB_NO_DEADLINE));
}

bool ob_fd_write(int fd, const void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t written = write(fd, (const char *)bytes + done, size - done);
        if (written >= 0)
            done += (size_t)written;
        else if (!worth_retrying(fd, POLLOUT))
            return false;
    }
    return true;
}

ptrdiff_t ob_fd_read(int fd, void *bytes, size_t capacity)
{
    size_t done = 0;
    while (done < capacity) {
        ssize_t got = read(fd, (char *)bytes + done, capacity - done);
        if (got == 0)
            break;
        if (got > 0)
            done += (size_t)got;
        else if (!worth_retrying(fd, POLLIN))
            return -1;
    }
    return (ptrdiff_t)done;
}

ptrdiff_t ob_fd_read_file(const char *path, void *bytes, size_t capacity)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
    if (fd < 0)
        return -1;
    ptrdiff_t size = ob_fd_read(fd, bytes, capacity);
    int cause = errno;
    close(fd);
    errno = cause;
    return size;
}

void ob_fd_close_from(int first)
{
    if (syscall(__NR_close_range, first, UINT_MAX, 0) == 0)
        return;
    /* Before Linux 5.9. Containers set limits in the billions, hence the cap. */
    enum { HIGHEST_TRIED = 1 << 14 };
    struct rlimit limit = {.rlim_cur = HIGHEST_TRIED};
    getrlimit(RLIMIT_NOFILE, &limit);
    for (int fd = first; fd < (int)ob_min(limit.rlim_cur, HIGHEST_TRIED); fd++)
        close(fd);
}

typedef union attachment {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
} attachment;

bool ob_fd_send_note(int socket, const void *note, size_t size, int attached)
{
    attachment control;
    memset(&control, 0, sizeof control);
    control.header =
        (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof attached), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), &attached, sizeof attached);
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)note, size},
                             .msg_iovlen = 1,
                             .msg_control = attached >= 0 ? &control : NULL,
                             .msg_controllen = attached >= 0 ? sizeof control : 0};
    return sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT) == (ssize_t)size;
}

bool ob_fd_receive_note(int socket, void *note, size_t size, int *attached)
{
    attachment control;
    struct msghdr message = {.msg_iov = &(struct iovec){note, size},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof *attached)};
    ssize_t got = recvmsg(socket, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    *attached = -1;
    if (got > 0 && CMSG_FIRSTHDR(&message) != NULL && control.header.cmsg_type == SCM_RIGHTS)
        memcpy(attached, CMSG_DATA(&control.header), sizeof *attached);
    if (got != (ssize_t)size && *attached >= 0) {
        close(*attached);
        *attached = -1;
    }
    return got == (ssize_t)size;
}
