#include "server/memory/graph_memory.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "base/compiler.h"

typedef struct span {
    uint64_t start, end;
} span;

/* A driver keeps these addresses for later graphs, so they are never forgotten. */
static void *spans;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Spans that overlap or touch are equal. */
static int compare(const void *left, const void *right)
{
    const span *a = left, *b = right;
    return (a->start > b->end) - (a->end < b->start);
}

bool ob_graph_memory_note(uint64_t address, uint64_t size)
{
    if (size == 0)
        return true;
    span *added = malloc(sizeof *added), **found;
    if (added == NULL)
        return false;
    *added = (span){address, address + size};
    pthread_mutex_lock(&lock);
    while ((found = tsearch(added, &spans, compare)) != NULL && *found != added) {
        span *neighbour = *found;
        *added = (span){ob_min(added->start, neighbour->start), ob_max(added->end, neighbour->end)};
        tdelete(neighbour, &spans, compare);
        free(neighbour);
    }
    pthread_mutex_unlock(&lock);
    if (found == NULL)
        free(added);
    return found != NULL;
}

bool ob_graph_memory_covers(uint64_t address, uint64_t size)
{
    pthread_mutex_lock(&lock);
    span **found = tfind(&(span){address, address}, &spans, compare);
    bool covers = found != NULL && size <= (*found)->end - address;
    pthread_mutex_unlock(&lock);
    return covers;
}
