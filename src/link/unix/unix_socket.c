#include "link/unix/unix_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"

#define RETRY_INTERVAL (5 * OB_MILLISECOND)
#define LOCK_PATIENCE OB_SECOND

/* As with a port, anyone who can reach it may connect, and the key decides. A container seldom has the server's user.
 */
enum { SOCKET_MODE = 0666 };

static ob_status name_socket(const ob_address *address, struct sockaddr_un *name, ob_error *error)
{
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    size_t length = strlen(address->host);
    /* A job's processes do not share a current folder. */
    if (address->host[0] != '/')
        return ob_error_set(error, OB_INVALID, "%s is not a full path; write three slashes, as in unix:///run/gpu.sock",
                            ob_address_format(address).text);
    if (length >= sizeof name->sun_path)
        return ob_error_set(error, OB_INVALID,
                            "the path in %s is too long for a socket, at %zu bytes; choose one of at most %zu",
                            ob_address_format(address).text, length, sizeof name->sun_path - 1);
    memcpy(name->sun_path, address->host, length);
    return OB_OK;
}

static int open_socket(void)
{
    return ob_fd_above_stdio(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

/* Returns 0 or the cause. */
static int connect_to(const struct sockaddr_un *name, int *fd)
{
    int made = open_socket();
    if (made >= 0 && connect(made, (const struct sockaddr *)name, sizeof *name) == 0) {
        *fd = made;
        return 0;
    }
    int cause = errno;
    if (made >= 0)
        close(made);
    return cause;
}

static bool is_socket(const char *path, int flags)
{
    struct stat file;
    return fstatat(AT_FDCWD, path, &file, flags) == 0 && S_ISSOCK(file.st_mode);
}

static const char *advise_client(const char *path, int cause)
{
    if (cause == EACCES || cause == EPERM)
        return "this user needs permission to write to the socket, and to enter each folder above it";
    if (cause == ECONNREFUSED && is_socket(path, 0))
        return "the socket file is stale, so start `outboard serve` again; a container must mount the socket's folder, "
               "not the file";
    if (cause == ECONNREFUSED)
        return "that file is not a socket, so check the path";
    return "start `outboard serve` with that address in --listen; a container must mount the socket's folder";
}

ob_status ob_unix_dial(const ob_address *address, const char *from, const ob_link_settings *settings, int64_t deadline,
                       int *fd, ob_error *error)
{
    (void)from, (void)settings;
    struct sockaddr_un name;
    ob_status status = name_socket(address, &name, error);
    if (status != OB_OK)
        return status;
    int cause;
    while ((cause = connect_to(&name, fd)) == EAGAIN && ob_now() < deadline) /* the listener's queue is full */
        ob_fd_poll(NULL, 0, ob_now() + RETRY_INTERVAL);
    if (cause == 0)
        return OB_OK;
    ob_error_set(error, OB_UNREACHABLE, "cannot reach a server at %s (%s); %s", ob_address_format(address).text,
                 strerror(cause), advise_client(name.sun_path, cause));
    errno = cause == ENOENT ? ECONNREFUSED : cause;
    return OB_UNREACHABLE;
}

/* A socket looks stale between another server's `bind` and `listen`, so servers take turns in a folder. Any user can
 * hold this lock, so it is not waited for long. */
static int lock_folder(struct sockaddr_un name)
{
    int folder = open(dirname(name.sun_path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int64_t deadline = ob_now() + LOCK_PATIENCE;
    while (folder >= 0 && flock(folder, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK && ob_now() < deadline)
        ob_fd_poll(NULL, 0, ob_now() + RETRY_INTERVAL);
    return folder;
}

static void unlock_folder(int folder)
{
    if (folder >= 0) {
        flock(folder, LOCK_UN); /* a child that was forked meanwhile has the descriptor too */
        close(folder);
    }
}

/* Returns 0, or why the file stays: EEXIST if it is no socket, EADDRINUSE if somebody listens. */
static int remove_if_stale(const struct sockaddr_un *name)
{
    if (!is_socket(name->sun_path, AT_SYMLINK_NOFOLLOW))
        return EEXIST;
    int probe = -1, cause = connect_to(name, &probe);
    if (cause == ECONNREFUSED)
        return unlink(name->sun_path) == 0 ? 0 : errno;
    if (probe >= 0)
        close(probe);
    return cause == EACCES ? cause : EADDRINUSE;
}

/* Returns 0 or the cause. */
static int listen_at(int fd, const struct sockaddr_un *name)
{
    int cause = bind(fd, (const struct sockaddr *)name, sizeof *name) == 0 ? 0 : errno;
    if (cause == EADDRINUSE && (cause = remove_if_stale(name)) == 0)
        cause = bind(fd, (const struct sockaddr *)name, sizeof *name) == 0 ? 0 : errno;
    if (cause != 0)
        return cause;
    fchmodat(AT_FDCWD, name->sun_path, SOCKET_MODE, AT_SYMLINK_NOFOLLOW); /* if it cannot, the umask decides */
    return listen(fd, SOMAXCONN) == 0 ? 0 : errno;
}

static const char *advise_server(int cause)
{
    switch (cause) {
    case EADDRINUSE:
        return "stop the server that listens there, or choose another path";
    case EEXIST:
        return "that file is not a socket, so move it or choose another path";
    case ENOENT:
        return "make its folder first";
    case EACCES:
    case EPERM:
        return "this user needs permission to write to its folder, and to replace any socket that is there";
    default:
        return "choose another path with --listen";
    }
}

ob_status ob_unix_listen(ob_address *address, const ob_link_settings *settings, int *fd, ob_error *error)
{
    (void)settings;
    struct sockaddr_un name;
    ob_status status = name_socket(address, &name, error);
    if (status != OB_OK)
        return status;
    int folder = lock_folder(name), listener = open_socket();
    int cause = listener >= 0 ? listen_at(listener, &name) : errno;
    unlock_folder(folder);
    if (cause == 0) {
        *fd = listener;
        return OB_OK;
    }
    if (listener >= 0)
        close(listener);
    return ob_error_set(error, OB_SYSTEM, "cannot listen on %s (%s); %s", ob_address_format(address).text,
                        strerror(cause), advise_server(cause));
}

void ob_unix_clean_up(const ob_address *address)
{
    struct sockaddr_un name;
    if (name_socket(address, &name, NULL) != OB_OK)
        return;
    int folder = lock_folder(name);
    remove_if_stale(&name);
    unlock_folder(folder);
}
