/* A thread pool, one for the process, that hashes, compresses and reads pieces of large copies. Its threads start with
 * the first task, and sleep when there is none. Any thread may call these, but not the child of a fork whose parent
 * has. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { OB_THREAD_POOL_MAX_SIZE = 8 };

/* Goes inside whatever the task is about, and lives until `run` is called. */
typedef struct ob_task {
    struct ob_task *next;
    void (*run)(struct ob_task *task);
} ob_task;

/* How many tasks can run at full speed side by side on this machine. */
unsigned ob_thread_pool_size(void);

/* Tasks begin in the order in which they were given. False if there is no thread and none can be started. */
bool ob_thread_pool_submit(ob_task *task);

/* Calls `run` for each index below `count`, on this thread and on helpers that are free, and waits for all. */
void ob_thread_pool_for_each(size_t count, void (*run)(void *argument, size_t index), void *argument);
