/* Threads that are safe to run inside someone else's process. */
#pragma once

#include <stdbool.h>

/* Starts a detached thread with every signal blocked, so that the program's handlers never run on it. */
bool ob_thread_start(const char *name, void *(*run)(void *), void *argument);
