#include "pair.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "link/greeting.h"
#include "link/tcp/tcp.h"
#include "link/tcp/tuning.h"
#include "rdma_faults.h"

enum { MAX_CONNECTIONS = 64, BUFFER = 64 << 10, CLIENT = 0, SERVER = 1 };

/* No end sends a frame within its first bytes. */
enum { HANDSHAKE_BYTES = 400 };

/* Each array is by the side that sends. */
typedef struct connection {
    int sockets[2];
    uint8_t lane;
    bool is_dead;
    size_t carried[2], limit[2], start[2], end[2];
    uint8_t bytes[2][BUFFER];
} connection;

struct relay {
    pthread_mutex_t lock; /* guards all that follows */
    pthread_t thread;
    ob_address target;
    int listener;
    bool is_rdma, stops, is_stalled, holds_bulk_lanes, damages, cuts_all;
    const char *text;
    uint64_t seed;
    unsigned cuts_wanted;
    relay_counts counts;
    connection *connections[MAX_CONNECTIONS];
};

static void remove_connection(connection **place, bool resets)
{
    for (int side = CLIENT; *place != NULL && side <= SERVER; side++) {
        setsockopt((*place)->sockets[side], SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = resets},
                   sizeof(struct linger));
        close((*place)->sockets[side]);
    }
    free(*place);
    *place = NULL;
}

/* Every scale from a byte to a few pieces is as likely as another. */
static void plan_cut(relay *self, connection *doomed)
{
    size_t scale = (size_t)256 << next_random(&self->seed) % 14;
    size_t side = next_random(&self->seed) % 2;
    if (self->is_rdma) /* its socket carries only a handshake */
        scale = 4 * HANDSHAKE_BYTES;
    doomed->limit[side] = doomed->carried[side] + 1 + next_random(&self->seed) % scale;
}

/* From the client's own port number where that is free: a real relay has it by chance, and must still be seen as one.
 */
static int connect_onwards(const relay *self, int client)
{
    struct sockaddr_in from = {0}, to = {.sin_family = AF_INET,
                                         .sin_port = htons(self->target.port),
                                         .sin_addr = {htonl(INADDR_LOOPBACK)}};
    getpeername(client, (struct sockaddr *)&from, &(socklen_t){sizeof from});
    from.sin_addr.s_addr = htonl(INADDR_LOOPBACK + 1);
    if (self->is_rdma && inet_pton(AF_INET, self->target.host, &to.sin_addr) == 1)
        from = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = to.sin_addr};
    int server = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    (void)bind(server, (struct sockaddr *)&from, sizeof from);
    if (connect(server, (struct sockaddr *)&to, sizeof to) == 0 && fcntl(server, F_SETFL, O_NONBLOCK) == 0)
        return server;
    close(server);
    return -1;
}

static void accept_connection(relay *self)
{
    int client = accept4(self->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC), server;
    connection **place = self->connections;
    while (place < self->connections + MAX_CONNECTIONS - 1 && *place != NULL)
        place++;
    if (client < 0 || *place != NULL || (server = connect_onwards(self, client)) < 0) {
        close(client);
        return;
    }
    *place = calloc(1, sizeof **place);
    (*place)->sockets[CLIENT] = client;
    (*place)->sockets[SERVER] = server;
    ob_tcp_stop_pacing_if_local(client);
    ob_tcp_stop_pacing_if_local(server);
    if (self->cuts_wanted > 0)
        plan_cut(self, *place);
}

static bool take_in(relay *self, connection *each, int side)
{
    uint8_t *bytes = each->bytes[side];
    ssize_t got = recv(each->sockets[side], bytes, BUFFER, 0);
    if (got <= 0)
        return got < 0 && errno == EAGAIN;
    if (side == CLIENT && each->carried[side] == 0 && (size_t)got >= sizeof(ob_greeting))
        each->lane = bytes[offsetof(ob_greeting, lane)];
    self->counts.sightings += self->text != NULL && memmem(bytes, (size_t)got, self->text, strlen(self->text)) != NULL;
    bytes[got - 1] ^= self->damages;
    self->damages = false;
    each->start[side] = 0;
    each->end[side] = (size_t)got;
    return true;
}

static void count_cut(relay *self, const connection *cut, int side)
{
    relay_counts *counts = &self->counts;
    counts->cuts++;
    ++*(side == CLIENT ? &counts->towards_server : &counts->towards_client);
    ++*(cut->carried[side] < HANDSHAKE_BYTES ? &counts->in_handshake
        : cut->lane == 0                     ? &counts->of_main_lane
                                             : &counts->of_bulk_lane);
}

/* False when the connection is over. */
static bool carry(relay *self, connection *each, int side)
{
    if (each->start[side] == each->end[side] && !take_in(self, each, side))
        return false;
    bool is_doomed = each->limit[side] > each->carried[side] && self->counts.cuts < self->cuts_wanted;
    size_t size =
        ob_min(each->end[side] - each->start[side], is_doomed ? each->limit[side] - each->carried[side] : BUFFER);
    ssize_t sent = size > 0 ? send(each->sockets[!side], each->bytes[side] + each->start[side], size, MSG_NOSIGNAL) : 0;
    if (sent < 0)
        return errno == EAGAIN;
    each->start[side] += (size_t)sent;
    each->carried[side] += (size_t)sent;
    if (is_doomed && each->carried[side] == each->limit[side]) {
        count_cut(self, each, side);
        return false;
    }
    return true;
}

static bool is_open(const relay *self, connection *each)
{
    if (each != NULL)
        each->is_dead |= self->is_stalled;
    return each != NULL && !each->is_dead && !(self->holds_bulk_lanes && each->lane != 0);
}

static void *run(void *argument)
{
    relay *self = argument;
    pthread_mutex_lock(&self->lock);
    while (!self->stops) {
        struct pollfd waits[MAX_CONNECTIONS + 1][2] = {[MAX_CONNECTIONS] = {{self->listener, POLLIN, 0}}};
        for (int i = 0; i < 2 * MAX_CONNECTIONS; i++) {
            connection *each = self->connections[i / 2];
            int side = i % 2;
            bool is_full = is_open(self, each) && each->start[side] < each->end[side];
            waits[i / 2][side] = (struct pollfd){is_open(self, each) ? each->sockets[side ^ is_full] : -1,
                                                 is_full ? POLLOUT : POLLIN, 0};
        }
        pthread_mutex_unlock(&self->lock);
        poll((struct pollfd *)waits, 2 * MAX_CONNECTIONS + 1, 5);
        pthread_mutex_lock(&self->lock);
        for (int i = 0; i < 2 * MAX_CONNECTIONS; i++) {
            connection **place = &self->connections[i / 2];
            if (self->cuts_all ||
                (waits[i / 2][i % 2].revents != 0 && is_open(self, *place) && !carry(self, *place, i % 2)))
                remove_connection(place, self->counts.cuts % 2);
        }
        self->cuts_all = false;
        if (waits[MAX_CONNECTIONS][0].revents != 0)
            accept_connection(self);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

relay *relay_start(const ob_address *target, ob_address *own)
{
    relay *self = malloc(sizeof *self);
    *self = (relay){.lock = PTHREAD_MUTEX_INITIALIZER, .target = *target, .is_rdma = is_over_rdma()};
    *own = self->is_rdma ? *target : (ob_address){.host = "127.0.0.1"};
    own->port = 0;
    assert_int_equal(ob_tcp_listen(own, &(ob_link_settings){0}, &self->listener, NULL), OB_OK);
    self->thread = start_thread(run, self);
    return self;
}

#define LOCKED(self, statement) (pthread_mutex_lock(&(self)->lock), (statement), pthread_mutex_unlock(&(self)->lock))

void relay_stop(relay *self)
{
    LOCKED(self, self->stops = true);
    join_thread(self->thread);
    for (int i = 0; i < MAX_CONNECTIONS; i++)
        remove_connection(&self->connections[i], true);
    close(self->listener);
    free(self);
}

relay_counts relay_count(relay *self)
{
    relay_counts counts;
    LOCKED(self, counts = self->counts);
    unsigned up = rdma_faults_count(true), down = rdma_faults_count(false);
    counts.cuts += up + down;
    counts.of_main_lane += up + down;
    counts.towards_server += up;
    counts.towards_client += down;
    return counts;
}

void relay_cut_randomly(relay *self, uint64_t seed, unsigned cuts)
{
    rdma_faults_cut_randomly(seed, cuts);
    LOCKED(self, (self->seed = seed, self->cuts_wanted = cuts, self->cuts_all = true));
}

void relay_cut(relay *self)
{
    LOCKED(self, self->cuts_all = true);
}

void relay_stall(relay *self, bool stalled)
{
    rdma_faults_stall(stalled);
    LOCKED(self, self->is_stalled = stalled);
}

void relay_hold_bulk_lanes(relay *self, bool held)
{
    assert_false(self->is_rdma);
    LOCKED(self, self->holds_bulk_lanes = held);
}

void relay_damage(relay *self)
{
    LOCKED(self, self->damages = true);
}

void relay_look_for(relay *self, const char *text)
{
    LOCKED(self, self->text = text);
}
