/* A process for each input, for the parts of the product that keep a session in globals and threads. */
#pragma once

#include "fuzz.h"

/* Runs `parser` in a child, whose coverage counts as ours. Aborts if the child ends in any way but these: the parser
 * returns, or some thread calls `fuzz_leave`. */
bool fuzz_isolate(fuzz_parser *parser, fuzz_input input);
_Noreturn void fuzz_leave(bool is_good);

/* From here on this process cannot connect to anything, change a file or folder, or signal another process. */
void fuzz_confine(void);

/* Whether another thread of this process runs, or waits for a core or the disk. */
bool fuzz_has_busy_thread(void);

/* Zeroes that later children share. */
void *fuzz_shared_memory(size_t size);
