/* The programs that the tests here measure. A test gives them a count on stdin, and looks at them while they await the
 * next.
 */
#pragma once

#include <pthread.h>
#include <unistd.h>

#include "contract/contract.h"

/* Zero once stdin has ended. */
static inline size_t next_count(void)
{
    char line[32] = "";
    dprintf(STDOUT_FILENO, any_failure() ? "failed\n" : "ready\n");
    return fgets(line, sizeof line, stdin) != NULL ? strtoull(line, NULL, 10) : 0;
}

static inline pthread_t start_small_thread(void *(*run)(void *), void *argument)
{
    enum { STACK = 256 << 10 };
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK);
    if (!EQUAL(pthread_create(&thread, &attributes, run, argument), 0))
        exit(EXIT_FAILURE);
    pthread_attr_destroy(&attributes);
    return thread;
}
