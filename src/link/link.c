/* A link's life: opening, waiting, failing and closing. */
#include <errno.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#include "base/clock.h"
#include "link/fd.h"
#include "link/open.h"
#include "link/state.h"
#include "link/tcp.h"

enum { DEFAULT_SILENCE_SECONDS = 20 };

#define SILENCE_CHECK_INTERVAL OB_SECOND
#define LINGER_WITHOUT_PROGRESS (2 * OB_SECOND)

static void destroy(ob_link *link)
{
    ob_link_abandon(link);
    ob_tls_free(link->tls);
    munmap(link, sizeof *link);
}

ob_link *ob_link_open(int socket, const ob_secret *secret, ob_link_options options)
{
    /* Mapped, so that the buffers cost memory only once a large message has used them. */
    ob_link *link = mmap(NULL, sizeof *link, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (link == MAP_FAILED) {
        close(socket);
        return NULL;
    }
#ifdef __SANITIZE_ADDRESS__
    __lsan_register_root_region(link, sizeof *link); /* The leak checker does not look in mapped memory by itself. */
#endif
    link->socket = socket;
    link->wake_fd = ob_fd_above_stdio(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    link->silence_seconds = options.silence_seconds > 0 ? options.silence_seconds : DEFAULT_SILENCE_SECONDS;
    pthread_mutex_init(&link->out.lock, NULL);
    link->out.sealed = (ob_tls_buffer){.bytes = link->out.sealed_bytes, .capacity = sizeof link->out.sealed_bytes};
    link->in.sealed = (ob_tls_buffer){.bytes = link->in.sealed_bytes, .capacity = sizeof link->in.sealed_bytes};
    link->in.plain = (ob_tls_buffer){.bytes = link->in.plain_bytes, .capacity = sizeof link->in.plain_bytes};
    link->tls = ob_tls_new(options.is_client, secret, &link->in.sealed, &link->out.sealed);
    if (link->wake_fd < 0 || link->tls == NULL) {
        destroy(link);
        return NULL;
    }
    if (options.key_lifetime > 0)
        ob_tls_set_key_lifetime(link->tls, options.key_lifetime);
    ob_tcp_stop_pacing_if_local(socket);
    ob_tcp_keep_alive(socket, link->silence_seconds);
    if (options.is_client && ob_tls_handshake(link->tls) == OB_AGAIN)
        ob_link_flush(link);
    return link;
}

ob_status ob_link_handshake(ob_link *link, int64_t deadline)
{
    for (;;) {
        ob_status progress = ob_tls_handshake(link->tls);
        ob_status status = ob_link_flush(link);
        if (progress == OB_DENIED) {
            ob_link_end(link, "the TLS handshake failed");
            return OB_DENIED;
        }
        if (progress == OB_OK) {
            atomic_store(&link->in.next_is_buffered, link->in.sealed.start < link->in.sealed.end);
            return status;
        }
        if (status == OB_OK)
            status = ob_link_await(link, POLLIN, deadline);
        if (status == OB_OK)
            status = ob_link_fill(link);
        if (status == OB_TIMED_OUT)
            ob_link_end(link, "the TLS handshake timed out");
        if (status != OB_OK && status != OB_AGAIN)
            return status;
    }
}

const char *ob_link_explain(int socket_error)
{
    switch (socket_error) {
    case 0:
    case EPIPE:
        return "connection closed by peer";
    case ECONNRESET:
        return "connection reset by peer";
    case ETIMEDOUT:
        return "the peer stopped answering";
    case EHOSTUNREACH:
    case ENETUNREACH:
    case ENETDOWN:
        return "no route to the peer";
    case EBADF:
    case ENOTSOCK:
        return "the program closed the connection's descriptor";
    default:
        return "network error";
    }
}

ob_status ob_link_fail(ob_link *link, const char *why)
{
    const char *none = NULL;
    atomic_compare_exchange_strong(&link->failure, &none, why);
    return OB_CLOSED;
}

ob_status ob_link_end(ob_link *link, const char *why)
{
    ob_link_fail(link, why);
    if (!atomic_exchange(&link->ended, true)) {
        /* Not SHUT_RDWR: the kernel would answer the peer's next byte with a reset, and drop what is still unsent. */
        shutdown(link->socket, SHUT_WR);
        eventfd_write(link->wake_fd, 1);
    }
    return OB_CLOSED;
}

ob_status ob_link_await(ob_link *link, short events, int64_t deadline)
{
    struct pollfd fds[] = {{.fd = link->socket, .events = events}, {.fd = link->wake_fd, .events = POLLIN}};
    while (!atomic_load(&link->ended)) {
        int64_t next_check = ob_now() + SILENCE_CHECK_INTERVAL;
        if (ob_fd_poll(fds, OB_COUNT(fds), next_check < deadline ? next_check : deadline) != 0)
            return atomic_load(&link->ended) ? OB_CLOSED : OB_OK;
        if (ob_tcp_has_vanished(link->socket, link->silence_seconds))
            return ob_link_end(link, ob_link_explain(ETIMEDOUT));
        if (deadline <= next_check)
            return OB_TIMED_OUT;
    }
    return OB_CLOSED;
}

void ob_link_wait(ob_link *link, int timeout_ms)
{
    if (!atomic_load_explicit(&link->in.next_is_buffered, memory_order_relaxed))
        ob_link_await(link, POLLIN, timeout_ms < 0 ? OB_NO_DEADLINE : ob_now() + timeout_ms * OB_MILLISECOND);
}

const char *ob_link_failure(const ob_link *link)
{
    const char *why = atomic_load(&link->failure);
    return why != NULL ? why : "no failure";
}

void ob_link_shutdown(ob_link *link)
{
    ob_link_end(link, "closed at this end");
}

/* Closing a socket that has unread bytes resets the connection and drops what is unsent, so discard what arrives until
 * the peer has acknowledged everything. */
static void linger(ob_link *link)
{
    int unsent, least_unsent = INT32_MAX;
    int64_t deadline = 0;
    /* The FIN counts as one. */
    while (ioctl(link->socket, SIOCOUTQ, &unsent) == 0 && unsent > 1) {
        if (unsent < least_unsent) {
            least_unsent = unsent;
            deadline = ob_now() + LINGER_WITHOUT_PROGRESS;
        }
        ssize_t got = recv(link->socket, link->in.sealed_bytes, sizeof link->in.sealed_bytes, MSG_DONTWAIT);
        if (got == 0 || (got < 0 && errno != EAGAIN) || ob_now() > deadline)
            return;
        ob_fd_poll(&(struct pollfd){.fd = link->socket, .events = POLLIN}, 1, ob_now() + OB_MILLISECOND);
    }
}

void ob_link_close(ob_link *link)
{
    if (link == NULL)
        return;
    ob_link_shutdown(link);
    linger(link);
    destroy(link);
}

void ob_link_abandon(ob_link *link)
{
    ob_link_fail(link, "the connection belongs to the parent process");
    atomic_store(&link->ended, true);
    if (link->socket >= 0)
        close(link->socket);
    if (link->wake_fd >= 0)
        close(link->wake_fd);
    link->socket = link->wake_fd = -1;
}
