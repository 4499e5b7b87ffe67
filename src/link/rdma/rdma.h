/* The rdma:// transport: a stream of bytes over reliable connections.
 *
 * A sender writes into a ring in the receiver's memory, and each write carries its length as immediate data. The
 * receiver sends back credits for the bytes and writes that it has dealt with. Each direction has a queue pair of its
 * own, so the sending and receiving threads share nothing. The first TCP socket stays open, to tell of the peer's end.
 */
#pragma once

#include "link/rdma/rdma_library.h"
#include "link/rdma/rdma_transport.h"
#include "outboard/memory_events.h"

enum {
    OB_RDMA_RING = 1 << 20,
    OB_RDMA_WRITES = 128, /* that may be without credit */
    OB_RDMA_CREDITS = 16, /* each returns a quarter of either limit or more, so at most 8 are ever unread */
    OB_RDMA_IN_PLACE_FROM = 64 << 10,
};

typedef struct ob_rdma_queue {
    struct rdma_cm_id *id;
    struct ibv_comp_channel *doorbell;
    struct ibv_cq *completions;
    int waiter; /* an epoll of the doorbell and the socket */
    uint32_t max_inline;
    uint64_t posted, completed; /* of what this end sends on it */
    int64_t next_socket_check;
    ob_flow end; /* OB_FLOW_BLOCKED while it lives */
    int cause;   /* an errno */
} ob_rdma_queue;

/* Bytes sent each way. */
typedef struct ob_rdma_counts {
    uint64_t inlined, copied, in_place;
} ob_rdma_counts;

typedef struct ob_rdma_sender {
    ob_rdma_queue queue;
    struct ibv_mr *staging; /* laid out as the peer's ring, so a credit frees both */
    uint64_t ring_address;
    uint32_t ring_key;
    uint64_t sent, credited_bytes, credited_writes;
    ob_memory_cache *cache;
    ob_memory_region *last_use[OB_RDMA_WRITES]; /* by write number: released when that write completes */
    ob_memory_region *region;                   /* of the large part being sent; null if it has to be copied */
    size_t part_left;
    ob_rdma_counts counts;
} ob_rdma_sender;

typedef struct ob_rdma_receiver {
    ob_rdma_queue queue;
    struct ibv_mr *ring; /* the only memory that the peer can touch */
    uint64_t arrived, consumed, credited;
    uint32_t writes_owed;
} ob_rdma_receiver;

typedef struct ob_rdma_connection {
    ob_connection base;
    int socket;
    struct rdma_event_channel *events;
    struct ibv_pd *domain;
    ob_rdma_sender out;
    ob_rdma_receiver in;
} ob_rdma_connection;

/* rdma_resources.c. These set errno on failure, and leave what they made to `ob_rdma_destroy`. */
ob_rdma_connection *ob_rdma_create(int socket);
bool ob_rdma_equip(ob_rdma_connection *connection, ob_rdma_queue *queue); /* once its `id` has a device */
bool ob_rdma_expect(ob_rdma_queue *queue);                                /* posts one receive */
void ob_rdma_destroy(ob_rdma_connection *connection);
void ob_rdma_abandon(ob_connection *connection);

/* rdma_connect.c */
ob_status ob_rdma_connect(ob_rdma_connection *connection, const ob_establishment *from, ob_error *error);

/* rdma_stream.c */
ob_flow ob_rdma_send(ob_connection *connection, const struct iovec *parts, size_t count, size_t *moved);
ob_flow ob_rdma_receive(ob_connection *connection, void *to, size_t capacity, size_t *moved);
bool ob_rdma_watch(ob_connection *connection, short direction, struct pollfd *wait);
bool ob_rdma_flush(ob_rdma_connection *connection, int64_t deadline); /* true once all is in the peer's ring */
