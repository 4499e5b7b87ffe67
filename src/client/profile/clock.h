/* Turns a worker's times into this process's. The caller locks. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* All zeroes before the first sample. An offset is what must be added to the worker's time. */
typedef struct ob_worker_clock {
    bool is_known;
    int64_t least, most, as_of; /* the offset was between these at that time of ours */
    int64_t offset;             /* the one in use */
    int64_t horizon;            /* the latest end so far, by the worker's clock; zero for none */
} ob_worker_clock;

/* The worker read `there` at some moment between `asked` and `answered`. */
void ob_worker_clock_sample(ob_worker_clock *clock, int64_t asked, int64_t there, int64_t answered);

/* Translates the times of a piece of work, in place. It keeps its length, and does not come to overlap earlier work. */
void ob_worker_clock_translate(ob_worker_clock *clock, int64_t *start, int64_t *end);
