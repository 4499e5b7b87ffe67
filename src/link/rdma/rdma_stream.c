/* The bytes of an RDMA connection: writes, credits and waiting. */
#include <arpa/inet.h>
#include <errno.h>
#include <string.h>

#include "base/clock.h"
#include "base/fd.h"
#include "link/rdma/rdma.h"

enum {
    LARGEST_WRITE = OB_RDMA_RING / 4, /* so that the receiver empties one while the next arrives */
    CREDIT_BYTE_BITS = 21,            /* a credit's immediate data: the bytes, and above them the writes */
    COMPLETIONS_AT_ONCE = 32,
};
_Static_assert(OB_RDMA_RING < 1 << CREDIT_BYTE_BITS && OB_RDMA_WRITES < 1 << (32 - CREDIT_BYTE_BITS), "credits fit");
_Static_assert((int)OB_RDMA_IN_PLACE_FROM >= (int)OB_STABLE_PART, "the device reads a part after `send` has returned");

/* A spinning caller makes a system call only this often. */
#define SOCKET_CHECK_INTERVAL OB_MILLISECOND

static bool is_alive(const ob_rdma_queue *queue)
{
    return queue->end == OB_FLOW_BLOCKED;
}

/* Nothing is sent on the socket any more: a FIN means that the peer closed or died, and all else is a break. */
static void check_socket(const ob_rdma_connection *c, ob_rdma_queue *queue)
{
    struct pollfd state = {.fd = c->socket, .events = POLLIN | POLLRDHUP};
    if (is_alive(queue) && poll(&state, 1, 0) > 0) {
        queue->end = state.revents == state.events ? OB_FLOW_CLOSED : OB_FLOW_BROKEN;
        queue->cause = ECONNRESET;
    }
}

static void check_socket_if_due(const ob_rdma_connection *c, ob_rdma_queue *queue)
{
    int64_t now = ob_now();
    if (now >= queue->next_socket_check) {
        queue->next_socket_check = now + SOCKET_CHECK_INTERVAL;
        check_socket(c, queue);
    }
}

static void fail(const ob_rdma_connection *c, ob_rdma_queue *queue, int cause)
{
    check_socket(c, queue); /* Work fails too when the peer has simply left. */
    if (is_alive(queue)) {
        queue->end = OB_FLOW_BROKEN;
        queue->cause = cause;
    }
}

static ob_flow standstill(const ob_rdma_queue *queue)
{
    errno = queue->cause;
    return queue->end;
}

static bool post(const ob_rdma_connection *c, ob_rdma_queue *queue, struct ibv_send_wr *request)
{
    struct ibv_send_wr *refused;
    int cause = ibv_post_send(queue->id->qp, request, &refused);
    if (cause != 0)
        fail(c, queue, cause);
    queue->posted += cause == 0;
    return cause == 0;
}

static bool take_credit(ob_rdma_sender *out, uint32_t credit)
{
    uint32_t bytes = credit & ((1 << CREDIT_BYTE_BITS) - 1), writes = credit >> CREDIT_BYTE_BITS;
    if (bytes > out->sent - out->credited_bytes || writes > out->queue.posted - out->credited_writes)
        return false;
    out->credited_bytes += bytes;
    out->credited_writes += writes;
    return true;
}

static bool take_write(ob_rdma_receiver *in, uint32_t size)
{
    if (size > OB_RDMA_RING - (in->arrived - in->credited) || in->writes_owed == OB_RDMA_WRITES)
        return false;
    in->arrived += size;
    in->writes_owed++;
    return true;
}

static void complete(ob_rdma_connection *c, ob_rdma_queue *queue, const struct ibv_wc *done)
{
    bool sends = queue == &c->out.queue;
    if (done->status != IBV_WC_SUCCESS) {
        fail(c, queue, done->status == IBV_WC_RETRY_EXC_ERR ? ETIMEDOUT : EIO);
    } else if (done->opcode & IBV_WC_RECV) {
        uint32_t value = ntohl(done->imm_data);
        if (!(done->wc_flags & IBV_WC_WITH_IMM) || !(sends ? take_credit(&c->out, value) : take_write(&c->in, value)))
            fail(c, queue, EPROTO);
        else if (!ob_rdma_expect(queue))
            fail(c, queue, errno);
    } else {
        ob_memory_region **region = &c->out.last_use[queue->completed++ % OB_RDMA_WRITES];
        if (sends && *region != NULL) {
            ob_memory_cache_release(c->out.cache, *region);
            *region = NULL;
        }
    }
}

static void reap(ob_rdma_connection *c, ob_rdma_queue *queue)
{
    struct ibv_wc done[COMPLETIONS_AT_ONCE];
    int count;
    do {
        count = queue->end != OB_FLOW_BROKEN ? ibv_poll_cq(queue->completions, COMPLETIONS_AT_ONCE, done) : 0;
        for (int i = 0; i < count && queue->end != OB_FLOW_BROKEN; i++)
            complete(c, queue, &done[i]);
    } while (count == COMPLETIONS_AT_ONCE);
    if (count < 0)
        fail(c, queue, EIO);
}

/* The most that the next write may hold. */
static size_t room(const ob_rdma_sender *out)
{
    const ob_rdma_queue *queue = &out->queue;
    if (!is_alive(queue) || queue->posted - ob_min(queue->completed, out->credited_writes) == OB_RDMA_WRITES)
        return 0;
    size_t unused = OB_RDMA_RING - (out->sent - out->credited_bytes);
    return ob_min(ob_min(unused, OB_RDMA_RING - out->sent % OB_RDMA_RING), LARGEST_WRITE);
}

static bool write_to_ring(ob_rdma_connection *c, const void *bytes, size_t size, const struct ibv_mr *source)
{
    ob_rdma_sender *out = &c->out;
    bool is_inline = size <= out->queue.max_inline;
    struct ibv_send_wr request = {
        .sg_list = &(struct ibv_sge){(uintptr_t)bytes, size, source->lkey},
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
        .send_flags = is_inline ? IBV_SEND_INLINE : 0,
        .imm_data = htonl(size),
        .wr.rdma = {out->ring_address + out->sent % OB_RDMA_RING, out->ring_key},
    };
    if (!post(c, &out->queue, &request))
        return false;
    out->sent += size;
    *(source != out->staging ? &out->counts.in_place : is_inline ? &out->counts.inlined : &out->counts.copied) += size;
    return true;
}

/* What is left of the caller's parts. */
typedef struct cursor {
    const struct iovec *part, *end;
    size_t offset;
} cursor;

static size_t left_in_part(cursor *at)
{
    for (; at->part < at->end && at->offset == at->part->iov_len; at->part++)
        at->offset = 0;
    return at->part < at->end ? at->part->iov_len - at->offset : 0;
}

static const char *advance(cursor *at, size_t size)
{
    at->offset += size;
    return (const char *)at->part->iov_base + at->offset - size;
}

/* A large part is registered once, however many calls it takes to send. One that cannot be is copied. */
static size_t write_large(ob_rdma_connection *c, cursor *at, size_t limit)
{
    ob_rdma_sender *out = &c->out;
    size_t left = left_in_part(at);
    if (out->part_left == 0) {
        out->part_left = left;
        out->region = ob_rdma.may_pin_programs_pages ? ob_memory_cache_acquire(out->cache, advance(at, 0), left) : NULL;
    }
    size_t size = ob_min(ob_min(left, out->part_left), limit);
    const void *bytes = advance(at, size);
    if (out->region == NULL)
        bytes = memcpy((char *)out->staging->addr + out->sent % OB_RDMA_RING, bytes, size);
    if (!write_to_ring(c, bytes, size, out->region != NULL ? ob_memory_region_handle(out->region) : out->staging))
        return 0;
    if ((out->part_left -= size) == 0) {
        out->last_use[(out->queue.posted - 1) % OB_RDMA_WRITES] = out->region;
        out->region = NULL;
    }
    return size;
}

static size_t write_small(ob_rdma_connection *c, cursor *at, size_t limit)
{
    char *gathered = (char *)c->out.staging->addr + c->out.sent % OB_RDMA_RING;
    size_t size = 0;
    for (size_t left; size < limit && (left = left_in_part(at)) > 0 && left < OB_RDMA_IN_PLACE_FROM;) {
        size_t piece = ob_min(left, limit - size);
        memcpy(gathered + size, advance(at, piece), piece);
        size += piece;
    }
    return write_to_ring(c, gathered, size, c->out.staging) ? size : 0;
}

ob_flow ob_rdma_send(ob_connection *connection, const struct iovec *parts, size_t count, size_t *moved)
{
    ob_rdma_connection *c = (ob_rdma_connection *)connection;
    cursor at = {parts, parts + count, 0};
    size_t total = 0;
    reap(c, &c->out.queue);
    for (size_t left, limit; (left = left_in_part(&at)) > 0 && (limit = room(&c->out)) > 0;)
        total += (c->out.part_left > 0 || left >= OB_RDMA_IN_PLACE_FROM ? write_large : write_small)(c, &at, limit);
    *moved = total;
    check_socket_if_due(c, &c->out.queue);
    return total > 0 ? OB_FLOW_MOVED : standstill(&c->out.queue);
}

static void give_credit(ob_rdma_connection *c)
{
    ob_rdma_receiver *in = &c->in;
    uint32_t bytes = in->consumed - in->credited;
    if ((bytes < OB_RDMA_RING / 4 && in->writes_owed < OB_RDMA_WRITES / 4) || !is_alive(&in->queue) ||
        in->queue.posted - in->queue.completed == OB_RDMA_CREDITS)
        return;
    struct ibv_send_wr request = {.opcode = IBV_WR_SEND_WITH_IMM,
                                  .imm_data = htonl(bytes | in->writes_owed << CREDIT_BYTE_BITS)};
    if (post(c, &in->queue, &request)) {
        in->credited = in->consumed;
        in->writes_owed = 0;
    }
}

ob_flow ob_rdma_receive(ob_connection *connection, void *to, size_t capacity, size_t *moved)
{
    ob_rdma_connection *c = (ob_rdma_connection *)connection;
    ob_rdma_receiver *in = &c->in;
    check_socket_if_due(c, &in->queue); /* First, so that what was written before the end is reaped after it. */
    reap(c, &in->queue);
    size_t size = ob_min(capacity, in->arrived - in->consumed), offset = in->consumed % OB_RDMA_RING;
    size_t before_wrap = ob_min(size, OB_RDMA_RING - offset);
    memcpy(to, (char *)in->ring->addr + offset, before_wrap);
    memcpy((char *)to + before_wrap, in->ring->addr, size - before_wrap);
    in->consumed += size;
    give_credit(c);
    *moved = size;
    return size > 0 ? OB_FLOW_MOVED : standstill(&in->queue);
}

/* Whatever completes after this rings the doorbell. */
static void arm(ob_rdma_connection *c, ob_rdma_queue *queue)
{
    struct ibv_cq *rung;
    void *context;
    while (ob_rdma.ibv_get_cq_event(queue->doorbell, &rung, &context) == 0)
        ob_rdma.ibv_ack_cq_events(rung, 1);
    int cause = ibv_req_notify_cq(queue->completions, 0);
    if (cause != 0)
        fail(c, queue, cause);
    check_socket(c, queue);
    reap(c, queue);
}

bool ob_rdma_watch(ob_connection *connection, short direction, struct pollfd *wait)
{
    ob_rdma_connection *c = (ob_rdma_connection *)connection;
    ob_rdma_queue *queue = direction == POLLIN ? &c->in.queue : &c->out.queue;
    *wait = (struct pollfd){.fd = queue->waiter, .events = POLLIN};
    arm(c, queue);
    if (direction != POLLIN)
        return room(&c->out) == 0 && is_alive(queue);
    give_credit(c);
    return c->in.arrived == c->in.consumed && is_alive(queue);
}

bool ob_rdma_flush(ob_rdma_connection *c, int64_t deadline)
{
    ob_rdma_queue *queue = &c->out.queue;
    do
        arm(c, queue);
    while (queue->completed != queue->posted && is_alive(queue) &&
           ob_fd_poll(&(struct pollfd){.fd = queue->waiter, .events = POLLIN}, 1, deadline) > 0);
    return queue->completed == queue->posted;
}
