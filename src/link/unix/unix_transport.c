/* unix://: a ring each way in a sealed memory file. Sockets only wake a peer that sleeps, and tell of its death.
 *
 * The server makes the file and the second socket, so it takes no descriptor from a client. The doorbells are sockets
 * and not event counters, because a peer could make a shared counter block, and its death would not show there. */
#include "link/unix/unix_transport.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"
#include "link/unix/unix_socket.h"

enum { SEALS = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL };

typedef struct unix_connection {
    ob_connection base;
    ob_unix_memory *memory;
    bool is_client;
    int data_doorbell, room_doorbell; /* each rings both ways; the first is the greeting's socket */
    atomic_int ending;                /* 0, EPIPE once the peer has gone, or what went wrong with a doorbell */
    OB_CACHE_ALIGNED ob_byte_ring_end out;
    OB_CACHE_ALIGNED ob_byte_ring_end in;
} unix_connection;

static void close_if_open(int fd)
{
    if (fd >= 0)
        close(fd);
}

static void abandon(ob_connection *connection)
{
    const unix_connection *self = (const unix_connection *)connection;
    close_if_open(self->data_doorbell);
    close_if_open(self->room_doorbell);
}

static void close_connection(ob_connection *connection, bool orderly)
{
    unix_connection *self = (unix_connection *)connection;
    if (self->memory != NULL) {
        atomic_store(&self->memory->has_reset[self->is_client], !orderly);
        munmap(self->memory, sizeof *self->memory);
    }
    abandon(connection);
    free(self);
}

static bool map_memory(unix_connection *self, int file)
{
    ob_unix_memory *memory = mmap(NULL, sizeof *memory, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED)
        return false;
    madvise(memory, sizeof *memory, MADV_DONTFORK);
    self->memory = memory;
    self->out = ob_byte_ring_writer(&memory->rings[self->is_client]);
    self->in = ob_byte_ring_reader(&memory->rings[!self->is_client]);
    return true;
}

/* This and the next return 0 or the cause. */
static int offer_memory(unix_connection *self)
{
    int doorbells[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, doorbells) != 0)
        return errno;
    self->room_doorbell = ob_fd_above_stdio(doorbells[0]);
    int file = memfd_create("outboard-rings", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    bool is_offered = self->room_doorbell >= 0 && file >= 0 && ftruncate(file, sizeof(ob_unix_memory)) == 0 &&
                      fcntl(file, F_ADD_SEALS, SEALS) == 0 && map_memory(self, file) &&
                      ob_fd_send_note(self->data_doorbell, "", 1, file) &&
                      ob_fd_send_note(self->data_doorbell, "", 1, doorbells[1]);
    int cause = is_offered ? 0 : errno;
    close_if_open(file);
    close(doorbells[1]);
    return cause;
}

static int receive_descriptor(int socket, int64_t deadline, int *fd)
{
    if (ob_fd_poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, deadline) <= 0)
        return ETIMEDOUT;
    if (!ob_fd_receive_note(socket, &(char){0}, 1, fd))
        return ECONNRESET;
    *fd = ob_fd_above_stdio(*fd);
    return *fd >= 0 ? 0 : EBADMSG;
}

/* A file that could shrink would turn our next access into a SIGBUS. */
static bool is_safe_to_map(int file)
{
    struct stat facts;
    int seals = fcntl(file, F_GET_SEALS);
    return seals >= 0 && (seals & SEALS) == SEALS && fstat(file, &facts) == 0 &&
           facts.st_size == sizeof(ob_unix_memory);
}

static int accept_memory(unix_connection *self, int64_t deadline)
{
    int file = -1, cause = receive_descriptor(self->data_doorbell, deadline, &file);
    if (cause == 0)
        cause = !is_safe_to_map(file) ? EPROTO : map_memory(self, file) ? 0 : errno;
    close_if_open(file);
    return cause != 0 ? cause : receive_descriptor(self->data_doorbell, deadline, &self->room_doorbell);
}

static ob_status explain(int cause, ob_error *error)
{
    switch (cause) {
    case ETIMEDOUT:
    case ECONNRESET:
        return ob_error_set(error, cause == ETIMEDOUT ? OB_TIMED_OUT : OB_CLOSED,
                            "the server %s before it shared its memory; see its log, and try again",
                            cause == ETIMEDOUT ? "stopped answering" : "closed the connection");
    case EBADMSG:
        return ob_error_set(error, OB_SYSTEM,
                            "the server's shared memory did not arrive; unix:// cannot cross a relay or a virtual "
                            "machine's edge, so use tcp:// there; otherwise raise the limit on descriptors");
    case EPROTO:
        return ob_error_set(error, OB_VERSION,
                            "the server's shared memory is unsealed or of another size; use the same Outboard at both "
                            "ends");
    default:
        return ob_error_set(error, OB_SYSTEM, "cannot set up shared memory (%s); raise this process's limits",
                            strerror(cause));
    }
}

static ob_status establish(const ob_establishment *from, ob_connection **made, ob_error *error)
{
    unix_connection *self = aligned_alloc(_Alignof(unix_connection), sizeof *self);
    if (self == NULL) {
        close(from->socket);
        return explain(ENOMEM, error);
    }
    *self = (unix_connection){.base.transport = &ob_unix_transport,
                              .is_client = from->is_client,
                              .data_doorbell = from->socket,
                              .room_doorbell = -1};
    int cause = from->is_client ? accept_memory(self, from->deadline) : offer_memory(self);
    if (cause != 0) {
        close_connection(&self->base, false);
        return explain(cause, error);
    }
    *made = &self->base;
    return OB_OK;
}

static ob_flow judge_ending(const unix_connection *self, int ending)
{
    if (ending == EPIPE && !atomic_load(&self->memory->has_reset[!self->is_client]))
        return OB_FLOW_CLOSED;
    errno = ending == EPIPE ? ECONNRESET : ending;
    return OB_FLOW_BROKEN;
}

static ob_flow finish_move(ob_byte_ring_end *end, int doorbell, ptrdiff_t result, size_t *moved)
{
    if (result == 0)
        return OB_FLOW_BLOCKED;
    if (ob_unlikely(result == OB_BYTE_RING_BROKEN)) {
        errno = EPROTO;
        return OB_FLOW_BROKEN;
    }
    /* If this fails, the doorbell is ringing already or `watch` will find it dead. */
    if (ob_byte_ring_must_wake_peer(end))
        send(doorbell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    *moved = (size_t)result;
    return OB_FLOW_MOVED;
}

static ob_flow send_parts(ob_connection *connection, const struct iovec *parts, size_t count, size_t *moved)
{
    unix_connection *self = (unix_connection *)connection;
    int ending = atomic_load(&self->ending);
    if (ob_unlikely(ending != 0))
        return judge_ending(self, ending);
    return finish_move(&self->out, self->data_doorbell, ob_byte_ring_write(&self->out, parts, count), moved);
}

static ob_flow receive(ob_connection *connection, void *to, size_t capacity, size_t *moved)
{
    unix_connection *self = (unix_connection *)connection;
    int ending = atomic_load(&self->ending); /* first: all that the peer wrote before it went is then in the ring */
    ob_flow flow = finish_move(&self->in, self->room_doorbell, ob_byte_ring_read(&self->in, to, capacity), moved);
    return flow == OB_FLOW_BLOCKED && ending != 0 ? judge_ending(self, ending) : flow;
}

static bool watch(ob_connection *connection, short direction, struct pollfd *wait)
{
    unix_connection *self = (unix_connection *)connection;
    *wait = (struct pollfd){.fd = direction == POLLIN ? self->data_doorbell : self->room_doorbell, .events = POLLIN};
    char rings[64];
    ssize_t got = recv(wait->fd, rings, sizeof rings, MSG_DONTWAIT);
    /* A process that dies with its doorbell ringing resets it. */
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR))
        atomic_store(&self->ending, got == 0 || errno == ECONNRESET ? EPIPE : errno);
    return ob_byte_ring_arm(direction == POLLIN ? &self->in : &self->out) && atomic_load(&self->ending) == 0;
}

static bool hush(ob_connection *connection, bool is_hushed)
{
    return ob_byte_ring_hush(&((unix_connection *)connection)->in, is_hushed);
}

const ob_transport ob_unix_transport = {
    .has_lanes = true,
    .dial = ob_unix_dial,
    .listen = ob_unix_listen,
    .clean_up = ob_unix_clean_up,
    .establish = establish,
    .send = send_parts,
    .receive = receive,
    .watch = watch,
    .hush = hush,
    .close = close_connection,
    .abandon = abandon,
};
