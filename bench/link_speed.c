/* The link beside a bare TCP socket, on loopback: a 64-byte round trip with both ends spinning, and one-way rates. */
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "link/fd.h"
#include "link/open.h"
#include "link/tcp.h"

enum { SMALL = 64, MEDIUM = 256 << 10, LARGE = 16 << 20, MAX_REPEATS = 20000 };

typedef struct end {
    int socket;
    ob_link *link; /* null: the bare socket */
    char *bytes;
} end;

/* `burst` messages of `size` bytes one way, then a small one back. */
typedef struct trial {
    size_t size;
    int burst, repeats;
    end client, server;
} trial;

static void require(bool condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "link_speed: cannot %s\n", what);
        exit(EXIT_FAILURE);
    }
}

static void send_message(const end *from, size_t size)
{
    ob_status status = from->link != NULL ? ob_link_send(from->link, &(struct iovec){from->bytes, size}, 1)
                                          : ob_fd_send(from->socket, from->bytes, size, OB_NO_DEADLINE);
    require(status == OB_OK, "send");
}

/* Spins for a message's start, and sleeps for the rest. */
static void receive_message(const end *to, size_t size)
{
    if (to->link != NULL) {
        while (ob_link_poll(to->link, &size) == OB_AGAIN) {
        }
        require(ob_link_read(to->link, to->bytes, size) == OB_OK, "receive");
        return;
    }
    ssize_t got;
    while ((got = recv(to->socket, to->bytes, size, MSG_DONTWAIT)) < 0 && errno == EAGAIN) {
    }
    require(got > 0 && ob_fd_receive(to->socket, to->bytes + got, size - (size_t)got, OB_NO_DEADLINE) == OB_OK,
            "receive");
}

static void start_end(end *self, bool encrypted, bool is_client)
{
    self->bytes = malloc(LARGE);
    require(self->bytes != NULL, "allocate");
    memset(self->bytes, 1, LARGE);
    ob_tcp_stop_pacing_if_local(self->socket); /* as a link does */
    if (encrypted) {
        self->link = ob_link_open(self->socket, &(ob_secret){{1}}, (ob_link_options){.is_client = is_client});
        require(self->link != NULL, "open a link");
    }
}

static void shake_hands(const end *self)
{
    require(self->link == NULL || ob_link_handshake(self->link, OB_NO_DEADLINE) == OB_OK, "shake hands");
}

static void finish_end(const end *self)
{
    if (self->link != NULL)
        ob_link_close(self->link);
    else
        close(self->socket);
    free(self->bytes);
}

static void *serve(void *argument)
{
    const trial *run = argument;
    shake_hands(&run->server);
    for (int i = 0; i < run->repeats; i++) {
        for (int j = 0; j < run->burst; j++)
            receive_message(&run->server, run->size);
        send_message(&run->server, SMALL);
    }
    return NULL;
}

static int ascending(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

static double median_nanoseconds(trial run, bool encrypted)
{
    ob_address address = {.host = "127.0.0.1"};
    int listener;
    require(ob_tcp_listen(&address, &listener, NULL) == OB_OK &&
                ob_tcp_connect(&address, OB_NO_DEADLINE, &run.client.socket, NULL) == OB_OK,
            "connect");
    ob_fd_poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, OB_NO_DEADLINE);
    run.server.socket = accept(listener, NULL, NULL);
    close(listener);
    start_end(&run.client, encrypted, true);
    start_end(&run.server, encrypted, false);
    pthread_t server;
    require(pthread_create(&server, NULL, serve, &run) == 0, "start a thread");
    shake_hands(&run.client);

    static int64_t times[MAX_REPEATS];
    for (int i = 0; i < run.repeats; i++) {
        int64_t start = ob_now();
        for (int j = 0; j < run.burst; j++)
            send_message(&run.client, run.size);
        receive_message(&run.client, SMALL);
        times[i] = ob_now() - start;
    }
    pthread_join(server, NULL);
    finish_end(&run.client);
    finish_end(&run.server);
    qsort(times, (size_t)run.repeats, sizeof times[0], ascending);
    int64_t median = times[run.repeats / 2];
    return (double)median;
}

static void print_time(const char *name, trial run)
{
    double bare = median_nanoseconds(run, false), link = median_nanoseconds(run, true);
    printf("%-28s %7.1f us   %7.1f us\n", name, bare / OB_MICROSECOND, link / OB_MICROSECOND);
}

int main(void)
{
    printf("%-28s %10s   %10s\n", "median", "bare TCP", "link");
    print_time("64 B round trip", (trial){.size = SMALL, .burst = 1, .repeats = MAX_REPEATS});
    print_time("256 KiB and a 64 B answer", (trial){.size = MEDIUM, .burst = 1, .repeats = 1000});
    trial bulk = {.size = LARGE, .burst = 4, .repeats = 21};
    double bytes = (double)bulk.size * bulk.burst;
    double bare = bytes / median_nanoseconds(bulk, false), link = bytes / median_nanoseconds(bulk, true);
    printf("%-28s %5.2f GB/s   %5.2f GB/s\n", "16 MiB messages, one way", bare, link);
    return EXIT_SUCCESS;
}
