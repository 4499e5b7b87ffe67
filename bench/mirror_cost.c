/* What a GiB of memory that kernels can reach costs each exchange, on this machine's CPU. No GPU takes part. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/compiler.h"
#include "mirror/replica.h"

enum { REPEATS = 5 };
static const size_t SIZE = (size_t)256 << 20;

typedef struct receiver {
    ob_replica *replica;
    int64_t spent;
} receiver;

static ob_status deliver(void *context, const void *diff, size_t size)
{
    receiver *to = context;
    int64_t start = ob_now();
    ob_status status = ob_replica_apply(to->replica, diff, size);
    to->spent += ob_now() - start;
    return status;
}

static char *add_memory(ob_replica *replica)
{
    char *memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (replica == NULL || memory == MAP_FAILED ||
        ob_replica_add(replica, 1, (uintptr_t)memory, SIZE, OB_REPLICA_OWN) != OB_OK) {
        fputs("out of memory\n", stderr);
        exit(1);
    }
    return memory;
}

static int by_value(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

static double median_ms_a_gib(int64_t *times)
{
    qsort(times, REPEATS, sizeof *times, by_value);
    const size_t middle = REPEATS / 2;
    return (double)times[middle] / OB_MILLISECOND * (1 << 30) / (double)SIZE;
}

static void measure(const char *method, ob_curtain *curtain)
{
    receiver to = {ob_replica_create(OB_REPLICA_HOST, curtain, NULL, NULL), 0};
    ob_replica *from = ob_replica_create(OB_REPLICA_DEVICE, NULL, deliver, &to);
    char *source = add_memory(from), *target = add_memory(to.replica);
    const struct {
        const char *name;
        size_t size;
    } writes[] = {{"everything", SIZE}, {"one word", 4}, {"nothing", 0}};
    int value = 0;
    for (size_t w = 0; w < OB_COUNT(writes); w++) {
        int64_t finding[REPEATS], storing[REPEATS];
        for (int i = 0; i < REPEATS; i++) {
            memset(source, ++value, writes[w].size);
            to.spent = 0;
            int64_t start = ob_now();
            ob_replica_publish(from, OB_REPLICA_NOW);
            finding[i] = ob_now() - start - to.spent;
            storing[i] = to.spent;
        }
        printf("%-10s %-11s %10.2f %10.2f\n", method, writes[w].name, median_ms_a_gib(finding),
               median_ms_a_gib(storing));
    }
    ob_replica_destroy(from);
    ob_replica_destroy(to.replica);
    munmap(source, SIZE);
    munmap(target, SIZE);
}

int main(void)
{
    printf("%-10s %-11s %10s %10s   (ms a GiB)\n", "method", "changed", "find", "store");
    measure("in view", NULL);
    ob_curtain *curtain = ob_curtain_open();
    if (curtain != NULL)
        measure("curtain", curtain);
    else
        puts("curtain: this kernel refuses");
    ob_curtain_close(curtain);
    return 0;
}
