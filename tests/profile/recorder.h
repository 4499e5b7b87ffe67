/* A small profiler on CUPTI, which prints each record as a line of JSON. */
#pragma once

#include <cupti.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(call)                                                                                                     \
    do {                                                                                                               \
        int result_ = (call);                                                                                          \
        if (result_ != 0) {                                                                                            \
            fprintf(stderr, "line %d: %s returned %d\n", __LINE__, #call, result_);                                    \
            exit(EXIT_FAILURE);                                                                                        \
        }                                                                                                              \
    } while (0)

/* Its clock is three times as fast as the machine's, as PyTorch's may be. */
enum { TICKS_A_NANOSECOND = 3 };

void start_recording(void);
void stop_recording(void);

/* Prints a record of the program's own, with the time. */
void mark(const char *name);

/* What is called between these two belongs to the operator with that number. */
void begin_operator(uint64_t number);
void end_operator(void);
