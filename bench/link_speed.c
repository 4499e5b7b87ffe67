/* The link beside a bare TCP socket, on loopback: a 64-byte round trip with both ends spinning, and one-way rates.
 *
 *   link_speed [LANES]...    with counts of bulk lanes, measures the rates for each as well
 */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "link/engine.h"
#include "link/fd.h"
#include "link/tcp.h"

enum { SMALL = 64, MEDIUM = 256 << 10, COPY_PIECE = 1 << 20, LARGE = 16 << 20, MAX_REPEATS = 20000 };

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

/* Spins for a small message, and sleeps in a stream of large ones. */
static void receive_message(const end *to, size_t size, bool spins)
{
    if (to->link != NULL) {
        while (ob_link_poll(to->link, &size) == OB_AGAIN) {
            if (!spins)
                ob_link_wait(to->link, -1);
        }
        require(ob_link_read(to->link, to->bytes, size) == OB_OK, "receive");
        return;
    }
    ssize_t got = 0;
    while (spins && (got = recv(to->socket, to->bytes, size, MSG_DONTWAIT)) < 0 && errno == EAGAIN) {
    }
    require(got >= 0 && ob_fd_receive(to->socket, to->bytes + got, size - (size_t)got, OB_NO_DEADLINE) == OB_OK,
            "receive");
}

static void start_end(end *self)
{
    self->bytes = malloc(LARGE);
    require(self->bytes != NULL, "allocate");
    memset(self->bytes, 1, LARGE);
}

static void connect_sockets(trial *run)
{
    ob_address address = {.host = "127.0.0.1"};
    ob_link_settings usual = {0};
    int listener;
    require(ob_tcp_listen(&address, &usual, &listener, NULL) == OB_OK &&
                ob_tcp_dial(&address, "", &usual, OB_NO_DEADLINE, &run->client.socket, NULL) == OB_OK,
            "connect");
    ob_fd_poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, OB_NO_DEADLINE);
    run->server.socket = accept(listener, NULL, NULL);
    close(listener);
    ob_tcp_stop_pacing_if_local(run->client.socket); /* as a link does */
    ob_tcp_stop_pacing_if_local(run->server.socket);
}

static _Atomic(ob_link *) accepted;

static void welcome(void *unused, ob_link *link)
{
    (void)unused;
    accepted = link;
}

static ob_link_acceptor *connect_links(trial *run, const ob_link_settings *settings)
{
    ob_address address = {.host = "127.0.0.1"};
    ob_secret key = {{1}};
    ob_link_acceptor *acceptor;
    require(ob_link_acceptor_start(&address, &key, settings, welcome, NULL, &acceptor, NULL) == OB_OK &&
                ob_link_dial(&address, &key, settings, OB_NO_DEADLINE, &run->client.link, NULL) == OB_OK,
            "connect");
    while ((run->server.link = atomic_exchange(&accepted, NULL)) == NULL) {
    }
    return acceptor;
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
    for (int i = 0; i < run->repeats; i++) {
        for (int j = 0; j < run->burst; j++)
            receive_message(&run->server, run->size, run->burst == 1);
        send_message(&run->server, SMALL);
    }
    return NULL;
}

static int ascending(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

/* With no settings, of the bare socket. */
static double median_nanoseconds(trial run, const ob_link_settings *settings)
{
    ob_link_acceptor *acceptor = NULL;
    if (settings != NULL)
        acceptor = connect_links(&run, settings);
    else
        connect_sockets(&run);
    start_end(&run.client);
    start_end(&run.server);
    pthread_t server;
    require(pthread_create(&server, NULL, serve, &run) == 0, "start a thread");

    static int64_t times[MAX_REPEATS];
    for (int i = 0; i < run.repeats; i++) {
        int64_t start = ob_now();
        for (int j = 0; j < run.burst; j++)
            send_message(&run.client, run.size);
        receive_message(&run.client, SMALL, run.burst == 1);
        times[i] = ob_now() - start;
    }
    pthread_join(server, NULL);
    finish_end(&run.client);
    finish_end(&run.server);
    ob_link_acceptor_stop(acceptor);
    qsort(times, (size_t)run.repeats, sizeof times[0], ascending);
    int64_t median = times[run.repeats / 2];
    return (double)median;
}

/* A rate for a burst, and otherwise a time. */
static void print_row(const char *name, trial run, ob_link_settings settings)
{
    ob_link_settings unencrypted = settings;
    unencrypted.unencrypted = true;
    const ob_link_settings *columns[] = {NULL, &unencrypted, &settings};
    printf("%-28s", name);
    for (size_t i = 0; i < OB_COUNT(columns); i++) {
        double time = median_nanoseconds(run, columns[i]);
        if (run.burst > 1)
            printf("  %7.2f GB/s", (double)run.size * run.burst / time);
        else
            printf("  %9.1f us", time / OB_MICROSECOND);
    }
    putchar('\n');
    fflush(stdout);
}

static void print_rates(ob_link_settings settings)
{
    print_row("1 MiB messages, one way", (trial){.size = COPY_PIECE, .burst = 256, .repeats = 5}, settings);
    print_row("16 MiB messages, one way", (trial){.size = LARGE, .burst = 16, .repeats = 5}, settings);
}

int main(int count, char **arguments)
{
    ob_link_settings settings = {0};
    ob_error error;
    for (int i = 1; i < count; i++) {
        if (ob_link_settings_parse(&(ob_link_settings){0}, "lanes", arguments[i], "LANES", &error) != OB_OK) {
            fprintf(stderr, "link_speed: %s\n", error.message);
            return EXIT_FAILURE;
        }
    }
    printf("%-28s  %12s  %12s  %12s\n", "median", "bare TCP", "link, no TLS", "link");
    print_row("64 B round trip", (trial){.size = SMALL, .burst = 1, .repeats = MAX_REPEATS}, settings);
    print_row("256 KiB and a 64 B answer", (trial){.size = MEDIUM, .burst = 1, .repeats = 1000}, settings);
    print_rates(settings);
    for (int i = 1; i < count; i++) {
        ob_link_settings_parse(&settings, "lanes", arguments[i], "LANES", NULL);
        printf("with %s bulk lanes\n", arguments[i]);
        print_rates(settings);
    }
    return EXIT_SUCCESS;
}
