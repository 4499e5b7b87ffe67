/* The queues and registered memory of an RDMA connection. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/fd.h"
#include "link/rdma/rdma.h"

enum { WANTED_INLINE = 220, CACHED_REGIONS = 1024, CACHED_BYTES = 1 << 30 };

/* Local reads only: the program's memory is never open to the peer. */
static void *register_pages(void *domain, void *address, size_t size)
{
    return ob_rdma.ibv_reg_mr(domain, address, size, 0);
}

static void deregister(void *domain, void *registration)
{
    (void)domain;
    ob_rdma.ibv_dereg_mr(registration);
}

static struct ibv_mr *make_ring(struct ibv_pd *domain, int access)
{
    void *bytes = mmap(NULL, OB_RDMA_RING, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        return NULL;
    madvise(bytes, OB_RDMA_RING, MADV_DONTFORK); /* An old kernel might leave the pinned pages to the child. */
    struct ibv_mr *ring = ob_rdma.ibv_reg_mr(domain, bytes, OB_RDMA_RING, access);
    if (ring == NULL)
        munmap(bytes, OB_RDMA_RING);
    return ring;
}

static void free_ring(struct ibv_mr *ring)
{
    if (ring == NULL)
        return;
    void *bytes = ring->addr;
    ob_rdma.ibv_dereg_mr(ring);
    munmap(bytes, OB_RDMA_RING);
}

/* A domain to itself, so that the ring's key is of no use on any other connection. */
static bool make_memory(ob_rdma_connection *c, struct ibv_context *device)
{
    if ((c->domain = ob_rdma.ibv_alloc_pd(device)) == NULL)
        return false;
    ob_memory_cache_options options = {sizeof options, register_pages, deregister, c->domain,
                                       CACHED_REGIONS, CACHED_BYTES,   0};
    return (c->out.cache = ob_memory_cache_create(&options)) != NULL &&
           (c->out.staging = make_ring(c->domain, 0)) != NULL &&
           (c->in.ring = make_ring(c->domain, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)) != NULL;
}

ob_rdma_connection *ob_rdma_create(int socket)
{
    ob_rdma_connection *c = malloc(sizeof *c);
    ob_rdma_queue queue = {.waiter = -1, .end = OB_FLOW_BLOCKED};
    if (c != NULL)
        *c = (ob_rdma_connection){{.transport = &ob_rdma_transport}, socket, .out.queue = queue, .in.queue = queue};
    return c;
}

bool ob_rdma_expect(ob_rdma_queue *queue)
{
    struct ibv_recv_wr request = {0}, *refused; /* All that it receives is the immediate data. */
    return (errno = ibv_post_recv(queue->id->qp, &request, &refused)) == 0;
}

static bool make_doorbell(ob_rdma_queue *queue, int socket)
{
    struct epoll_event wanted = {.events = EPOLLIN | EPOLLRDHUP};
    return (queue->doorbell = ob_rdma.ibv_create_comp_channel(queue->id->verbs)) != NULL &&
           fcntl(queue->doorbell->fd, F_SETFL, O_NONBLOCK) == 0 &&
           (queue->waiter = ob_fd_above_stdio(epoll_create1(EPOLL_CLOEXEC))) >= 0 &&
           epoll_ctl(queue->waiter, EPOLL_CTL_ADD, queue->doorbell->fd, &wanted) == 0 &&
           epoll_ctl(queue->waiter, EPOLL_CTL_ADD, socket, &wanted) == 0;
}

bool ob_rdma_equip(ob_rdma_connection *c, ob_rdma_queue *queue)
{
    struct ibv_context *device = queue->id->verbs;
    if ((c->domain == NULL && !make_memory(c, device)) || !make_doorbell(queue, c->socket))
        return false;
    queue->completions = ob_rdma.ibv_create_cq(device, OB_RDMA_WRITES + OB_RDMA_CREDITS, NULL, queue->doorbell, 0);
    if (queue->completions == NULL)
        return false;

    bool sends = queue == &c->out.queue;
    uint32_t receives = sends ? OB_RDMA_CREDITS : OB_RDMA_WRITES;
    struct ibv_qp_init_attr wanted = {
        .send_cq = queue->completions,
        .recv_cq = queue->completions,
        .cap = {sends ? OB_RDMA_WRITES : OB_RDMA_CREDITS, receives, 1, 1, sends ? WANTED_INLINE : 0},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1,
    };
    /* A device does not tell its inline limit; it only refuses more. */
    while (ob_rdma.rdma_create_qp(queue->id, c->domain, &wanted) != 0) {
        if (wanted.cap.max_inline_data == 0)
            return false;
        wanted.cap.max_inline_data /= 2;
    }
    queue->max_inline = wanted.cap.max_inline_data;
    while (receives-- > 0)
        if (!ob_rdma_expect(queue))
            return false;
    return true;
}

static void free_queue(ob_rdma_queue *queue)
{
    if (queue->id != NULL && queue->id->qp != NULL)
        ob_rdma.rdma_destroy_qp(queue->id);
    if (queue->completions != NULL)
        ob_rdma.ibv_destroy_cq(queue->completions);
    if (queue->waiter >= 0)
        close(queue->waiter);
    if (queue->doorbell != NULL)
        ob_rdma.ibv_destroy_comp_channel(queue->doorbell);
    if (queue->id != NULL)
        ob_rdma.rdma_destroy_id(queue->id);
}

void ob_rdma_destroy(ob_rdma_connection *c)
{
    free_queue(&c->out.queue);
    free_queue(&c->in.queue);
    for (size_t i = 0; i < OB_RDMA_WRITES; i++)
        ob_memory_cache_release(c->out.cache, c->out.last_use[i]);
    ob_memory_cache_release(c->out.cache, c->out.region);
    ob_memory_cache_destroy(c->out.cache);
    free_ring(c->out.staging);
    free_ring(c->in.ring);
    if (c->domain != NULL)
        ob_rdma.ibv_dealloc_pd(c->domain);
    if (c->events != NULL)
        ob_rdma.rdma_destroy_event_channel(c->events);
    close(c->socket);
    free(c);
}

void ob_rdma_abandon(ob_connection *connection)
{
    ob_rdma_connection *c = (ob_rdma_connection *)connection;
    const ob_rdma_queue *out = &c->out.queue, *in = &c->in.queue;
    const int descriptors[] = {c->socket, c->events->fd, out->waiter, out->doorbell->fd, in->waiter, in->doorbell->fd};
    for (size_t i = 0; i < OB_COUNT(descriptors); i++)
        close(descriptors[i]);
}
