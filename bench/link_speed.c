/* The link beside a bare socket and ZeroMQ, on loopback and through slow_link. See docs/internals/benchmarks.md.
 *
 *   link_speed [--loopback] [--only PATTERN] [LANES]...
 *
 * With counts of bulk lanes, it measures the link's rates for each as well. --loopback leaves the distant path out, and
 * --only every row and column whose "ROW: COLUMN" does not match that shell pattern.
 */
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "carriers/carrier.h"
#include "link/core/settings.h"

enum { SMALL = 64, MEDIUM = 256 << 10, COPY_PIECE = 1 << 20, LARGE = 16 << 20, BURST_BYTES = 256 << 20 };
enum { MAX_ROUNDS = 20000, WARMING_SHARE = 4 };

/* A round trip depends on which two cores its threads land on, by more than the columns differ. */
enum { PASSES = 3, SMALL_PASSES = 21 };
#define TRIAL_TIME (100 * OB_MILLISECOND)

/* A round is one message of `size` bytes, or a burst of them, and then a small one back. */
typedef struct row {
    const char *name;
    size_t size;
    waiting how; /* BLOCKING rows are bursts, and give a rate */
    bool is_distant;
    const char *lanes;
} row;

static const struct column {
    const char *name;
    const carrier *carrier;
    bool is_encrypted, copies;
} columns[] = {
    {"bare TCP", &tcp_carrier, false, false},        {"ZeroMQ", &zeromq_carrier, false, false},
    {"ZeroMQ, CURVE", &zeromq_carrier, true, false}, {"link, no TLS", &outboard_carrier, false, false},
    {"link", &outboard_carrier, true, false},        {"link, copying", &outboard_carrier, true, true},
    {"link, unix://", &unix_carrier, false, false},
};

typedef struct trial {
    const row *row;
    const carrier *carrier;
    atomic_int burst; /* of the round that is under way, as is `is_last` */
    atomic_bool is_last;
} trial;

static char buffers[SIDES][LARGE];
static pid_t relay;
static const char *only = "*";

static void stop_relay(void)
{
    if (relay > 0 && kill(relay, SIGKILL) == 0)
        waitpid(relay, NULL, 0);
    relay = 0;
}

void give_up(const char *what)
{
    fprintf(stderr, "link_speed: cannot %s\n", what);
    stop_relay();
    exit(EXIT_FAILURE);
}

/* 1 Gbit/s with a round trip of 50 ms. Returns its port. */
static uint16_t start_relay(uint16_t target)
{
    char own[PATH_MAX] = "", path[PATH_MAX + sizeof "/slow_link"], port[16] = "";
    int output[2];
    require(readlink("/proc/self/exe", own, sizeof own - 1) > 0 && pipe2(output, O_CLOEXEC) == 0, "find slow_link");
    snprintf(path, sizeof path, "%.*s/slow_link", (int)(strrchr(own, '/') - own), own);
    snprintf(port, sizeof port, "%u", target);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
    require(posix_spawn(&relay, path, &actions, NULL, (char *[]){path, "0", port, "50000", "1000", NULL}, environ) == 0,
            "start slow_link, which must be in the same folder");
    posix_spawn_file_actions_destroy(&actions);
    close(output[1]);
    memset(port, 0, sizeof port);
    require(read(output[0], port, sizeof port - 1) > 0, "learn slow_link's port");
    close(output[0]);
    return (uint16_t)strtoul(port, NULL, 10);
}

static void *serve(void *argument)
{
    trial *run = argument;
    for (bool is_last = false; !is_last;) {
        int count = 0;
        do
            run->carrier->receive(SERVER, buffers[SERVER], run->row->size, run->row->how);
        while (++count < run->burst);
        is_last = run->is_last;
        run->carrier->send(SERVER, buffers[SERVER], SMALL);
    }
    return NULL;
}

static double time_round(trial *run, int burst)
{
    run->burst = burst;
    int64_t start = ob_now();
    for (int i = 0; i < burst; i++)
        run->carrier->send(CLIENT, buffers[CLIENT], run->row->size);
    run->carrier->receive(CLIENT, buffers[CLIENT], SMALL, run->row->how);
    return (double)(ob_now() - start);
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, ascending);
    return values[count / 2];
}

static bool is_wanted(const row *row, const struct column *column)
{
    char name[128];
    snprintf(name, sizeof name, "%s: %s", row->name, column->name);
    return fnmatch(only, name, 0) == 0 && !(row->is_distant && column->carrier == &unix_carrier) &&
           !(column->copies && (row->how != BLOCKING || row->is_distant)) &&
           (row->lanes == NULL || column->carrier == &outboard_carrier);
}

/* The median round of a new connection, in nanoseconds; 0 if it is not wanted, or the carrier is missing. */
static double measure(const row *row, const struct column *column)
{
    if (!is_wanted(row, column))
        return 0;
    trial run = {.row = row, .carrier = column->carrier};
    uint16_t port = run.carrier->listen((carrier_options){column->is_encrypted, column->copies, row->lanes});
    if (port == 0)
        return 0;
    run.carrier->connect(row->is_distant ? start_relay(port) : port);
    pthread_t server;
    require(pthread_create(&server, NULL, serve, &run) == 0, "start a thread");

    static double times[MAX_ROUNDS];
    int burst = row->how == BLOCKING ? (int)(BURST_BYTES / row->size) : 1;
    time_round(&run, (burst + WARMING_SHARE - 1) / WARMING_SHARE);
    size_t rounds = 0;
    for (int64_t end = ob_now() + TRIAL_TIME; rounds < MAX_ROUNDS && ob_now() < end;)
        times[rounds++] = time_round(&run, burst);
    run.is_last = true;
    time_round(&run, 1);

    pthread_join(server, NULL);
    run.carrier->close();
    stop_relay();
    return median(times, rounds);
}

/* The columns take turns, so that a change in the machine's load falls on them alike. */
static void print_row(row row)
{
    double times[OB_COUNT(columns)][SMALL_PASSES];
    size_t passes = row.is_distant ? 1 : row.size == SMALL ? SMALL_PASSES : PASSES;
    for (size_t pass = 0; pass < passes; pass++) {
        for (size_t i = 0; i < OB_COUNT(columns); i++)
            times[i][pass] = measure(&row, &columns[i]);
    }
    printf("%-34s", row.name);
    for (size_t i = 0; i < OB_COUNT(columns); i++) {
        double time = median(times[i], passes);
        if (time == 0)
            printf("  %13s", is_wanted(&row, &columns[i]) ? "not installed" : "-");
        else if (row.is_distant)
            printf("  %6.0f Mbit/s", 8000.0 * BURST_BYTES / time);
        else if (row.how == BLOCKING)
            printf("  %8.2f GB/s", BURST_BYTES / time);
        else
            printf("  %10.1f us", time / OB_MICROSECOND);
    }
    putchar('\n');
    fflush(stdout);
}

static void print_rates(const char *lanes)
{
    print_row((row){"1 MiB messages, one way", COPY_PIECE, BLOCKING, .lanes = lanes});
    print_row((row){"16 MiB messages, one way", LARGE, BLOCKING, .lanes = lanes});
}

int main(int count, char **arguments)
{
    ob_error error;
    bool goes_far = true;
    int first = 1;
    for (; first < count; first++) {
        if (strcmp(arguments[first], "--loopback") == 0)
            goes_far = false;
        else if (strcmp(arguments[first], "--only") == 0 && first + 1 < count)
            only = arguments[++first];
        else
            break;
    }
    for (int i = first; i < count; i++) {
        if (ob_link_settings_parse(&(ob_link_settings){0}, "lanes", arguments[i], "LANES", &error) != OB_OK) {
            fprintf(stderr, "link_speed: %s\n", error.message);
            return EXIT_FAILURE;
        }
    }
    memset(buffers, 1, sizeof buffers);
    printf("%-34s", "median");
    for (size_t i = 0; i < OB_COUNT(columns); i++)
        printf("  %13s", columns[i].name);
    putchar('\n');
    print_row((row){"64 B round trip, spinning", SMALL, .how = SPINNING});
    print_row((row){"64 B round trip, sleeping", SMALL, .how = SLEEPING});
    print_row((row){"256 KiB and a 64 B answer", MEDIUM, .how = SPINNING});
    print_rates(NULL);
    if (goes_far)
        print_row((row){"1 MiB messages, 1 Gbit/s and 50 ms", COPY_PIECE, BLOCKING, .is_distant = true});
    for (int i = first; i < count; i++) {
        printf("with %s bulk lanes\n", arguments[i]);
        print_rates(arguments[i]);
    }
    return EXIT_SUCCESS;
}
