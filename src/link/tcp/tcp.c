#include "link/tcp/tcp.h"

#include <errno.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "link/core/resolve.h"

enum { MAX_ATTEMPTS = 16 };

/* A host's next address is tried this long after the last, so that one dead route costs little (RFC 8305). */
#define ATTEMPT_DELAY (250 * OB_MILLISECOND)
#define LISTEN_LOOKUP_TIME (4 * OB_SECOND)

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

/* What a new socket is to be like. */
typedef struct socket_plan {
    const char *from; /* a local address or an interface's name; or empty */
    int buffer;
} socket_plan;

/* Accepted sockets inherit these options from their listener. */
static int open_socket(int family, socket_plan plan)
{
    int fd = ob_fd_above_stdio(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd >= 0)
        set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    if (fd >= 0 && plan.buffer > 0) {
        set_option(fd, SOL_SOCKET, SO_SNDBUF, plan.buffer);
        set_option(fd, SOL_SOCKET, SO_RCVBUF, plan.buffer);
    }
    return fd;
}

static bool is_interface(const char *name)
{
    return name[0] != '\0' && strlen(name) < IF_NAMESIZE && if_nametoindex(name) != 0;
}

static bool bind_locally(int fd, int family, const char *from)
{
    if (from[0] == '\0')
        return true;
    if (is_interface(from))
        return setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, from, (socklen_t)strlen(from)) == 0;
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST, .ai_family = family, .ai_socktype = SOCK_STREAM};
    if (getaddrinfo(from, NULL, &hints, &found) != 0) {
        errno = EADDRNOTAVAIL;
        return false;
    }
    bool bound = bind(fd, found->ai_addr, found->ai_addrlen) == 0;
    freeaddrinfo(found);
    return bound;
}

static int close_keeping_errno(int fd)
{
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

static int start_connecting(const struct addrinfo *to, socket_plan plan)
{
    int fd = open_socket(to->ai_family, plan);
    if (fd >= 0 && (!bind_locally(fd, to->ai_family, plan.from) ||
                    (connect(fd, to->ai_addr, to->ai_addrlen) != 0 && errno != EINPROGRESS)))
        return close_keeping_errno(fd);
    return fd;
}

/* Removes the attempts that have ended. Returns one that succeeded, or -1. */
static int collect(struct pollfd *attempts, size_t *count, int *cause)
{
    for (size_t i = *count; i-- > 0;) {
        if (attempts[i].revents == 0)
            continue;
        int fd = attempts[i].fd;
        attempts[i] = attempts[--*count];
        if (getsockopt(fd, SOL_SOCKET, SO_ERROR, cause, &(socklen_t){sizeof *cause}) != 0)
            *cause = errno;
        if (*cause == 0)
            return fd;
        close(fd);
    }
    return -1;
}

static int connect_to_any(const struct addrinfo *next, socket_plan plan, int64_t deadline, int *cause)
{
    struct pollfd attempts[MAX_ATTEMPTS];
    size_t count = 0;
    int winner = -1;
    while (winner < 0 && (next != NULL || count > 0)) {
        if (next != NULL && count < MAX_ATTEMPTS) {
            int fd = start_connecting(next, plan);
            next = next->ai_next;
            if (fd < 0) {
                *cause = *cause != 0 ? *cause : errno;
                continue;
            }
            attempts[count++] = (struct pollfd){.fd = fd, .events = POLLOUT};
        }
        int64_t next_attempt = ob_now() + ATTEMPT_DELAY;
        if (ob_fd_poll(attempts, count, next != NULL && next_attempt < deadline ? next_attempt : deadline) > 0) {
            winner = collect(attempts, &count, cause);
        } else if (ob_now() >= deadline) {
            *cause = ETIMEDOUT;
            break;
        }
    }
    while (count > 0)
        close(attempts[--count].fd);
    return winner;
}

ob_status ob_tcp_dial(const ob_address *address, const char *from, const ob_link_settings *settings, int64_t deadline,
                      int *fd, ob_error *error)
{
    struct addrinfo *found;
    ob_status status = ob_resolve(address, deadline, &found, error);
    if (status != OB_OK)
        return status;
    int cause = 0;
    int connected = connect_to_any(found, (socket_plan){from, settings->socket_buffer}, deadline, &cause);
    freeaddrinfo(found);
    if (connected < 0 && from[0] != '\0')
        ob_error_set(error, OB_UNREACHABLE,
                     "cannot reach a server at %s from %s (%s); check both, and that `outboard serve` is running there",
                     ob_address_format(address).text, from, strerror(cause));
    else if (connected < 0)
        ob_error_set(error, OB_UNREACHABLE,
                     "cannot reach a server at %s (%s); start `outboard serve` there, and check the address "
                     "and any firewall",
                     ob_address_format(address).text, strerror(cause));
    errno = cause;
    if (connected < 0)
        return OB_UNREACHABLE;
    *fd = connected;
    return OB_OK;
}

static int listen_on(const void *where, socklen_t size, socket_plan plan)
{
    int family = ((const struct sockaddr *)where)->sa_family;
    int fd = open_socket(family, plan);
    if (fd < 0)
        return -1;
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (family == AF_INET6)
        set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (!bind_locally(fd, family, plan.from) || bind(fd, (const struct sockaddr *)where, size) != 0 ||
        listen(fd, SOMAXCONN) != 0)
        return close_keeping_errno(fd);
    return fd;
}

static int listen_everywhere(uint16_t port, socket_plan plan)
{
    struct sockaddr_in6 both = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
    struct sockaddr_in ipv4 = {.sin_family = AF_INET, .sin_port = htons(port)};
    int fd = listen_on(&both, sizeof both, plan);
    return fd >= 0 || errno == EADDRINUSE ? fd : listen_on(&ipv4, sizeof ipv4, plan);
}

/* IPv4 first: whoever listens on "localhost" expects 127.0.0.1 to answer. */
static int listen_on_any(const struct addrinfo *found, socket_plan plan)
{
    static const int families[] = {AF_INET, AF_INET6};
    errno = EAFNOSUPPORT;
    for (size_t i = 0; i < OB_COUNT(families); i++) {
        for (const struct addrinfo *each = found; each != NULL; each = each->ai_next) {
            int fd = each->ai_family == families[i] ? listen_on(each->ai_addr, each->ai_addrlen, plan) : -1;
            if (fd >= 0 || errno == EADDRINUSE)
                return fd;
        }
    }
    return -1;
}

ob_status ob_tcp_listen(ob_address *address, const ob_link_settings *settings, int *fd, ob_error *error)
{
    struct addrinfo *found = NULL;
    socket_plan plan = {is_interface(address->host) ? address->host : "", settings->socket_buffer};
    if (address->host[0] != '\0' && plan.from[0] == '\0' &&
        ob_resolve(address, ob_now() + LISTEN_LOOKUP_TIME, &found, error) != OB_OK)
        return OB_UNREACHABLE;
    int listener = found != NULL ? listen_on_any(found, plan) : listen_everywhere(address->port, plan);
    int cause = errno;
    if (found != NULL)
        freeaddrinfo(found);
    if (listener < 0)
        return ob_error_set(error, OB_SYSTEM, "cannot listen on %s (%s); choose another address or port with --listen",
                            ob_address_format(address).text, strerror(cause));

    struct sockaddr_in6 bound = {0}; /* the port lies at the same offset in both families */
    getsockname(listener, (struct sockaddr *)&bound, &(socklen_t){sizeof bound});
    address->port = ntohs(bound.sin6_port);
    *fd = listener;
    return OB_OK;
}
