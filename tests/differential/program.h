/* A random CUDA program with no race. Its steps, taken one by one in the order listed, therefore give the only results
 * that CUDA allows, and each step carries those. */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "base/compiler.h"

enum { MAX_STEPS = 512, MAX_THREADS = 3, MAX_BUFFERS = 12, MAX_EVENTS = 4, MAX_GRAPHS = 2, MAX_NODES = 4 };
enum { LEGACY = 0, FIRST_PER_THREAD = 1, FIRST_CREATED = FIRST_PER_THREAD + MAX_THREADS, MAX_STREAMS = 8 };
enum { SMALL_EXTENT = 96 << 10, LARGE_EXTENT = 3 << 20 }; /* the most that a program uses of a buffer */
enum { NONE = -1 };

typedef enum memory_kind { DEVICE, POOLED, PAGEABLE, PINNED, REGISTERED, MAPPED, MANAGED } memory_kind;

typedef struct buffer {
    memory_kind kind;
    bool is_kept; /* from one program to the next, because allocating takes longer than all the rest */
    uint32_t size;
    bool is_mapping; /* device memory from the virtual memory calls */
} buffer;

typedef struct place {
    int buffer;
    uint32_t offset;
} place;

typedef enum effect_kind { NO_EFFECT, FILL, FILL_COMPRESSIBLY, SET, ADD, COPY, HASH } effect_kind;

/* What a step does to memory. Only COPY and HASH take parts of words. */
typedef struct effect {
    effect_kind kind;
    place to, from;
    uint32_t size, value;
} effect;

/* clang-format off */
#define CALLS(X) \
    X(ON_HOST) X(PAUSE) X(KERNEL) X(STALL) X(MEMSET) X(WRITE_VALUE) X(COPY_ASYNC) X(COPY_BLOCKING) \
    X(HOST_FUNCTION) X(CALLBACK) X(ALLOCATE) X(FREE) X(ASK_ADDRESS) X(INVALID) X(STREAM_CREATE) X(STREAM_DESTROY) \
    X(STREAM_SYNC) X(STREAM_POLL) X(STREAM_PEEK) X(STREAM_QUERY) X(CONTEXT_SYNC) X(EVENT_CREATE) X(EVENT_DESTROY) \
    X(EVENT_RECORD) X(EVENT_WAIT) X(EVENT_SYNC) X(EVENT_POLL) X(EVENT_QUERY) X(AWAIT_FUNCTION) X(GRAPH_CAPTURE) \
    X(GRAPH_UPDATE) X(GRAPH_LAUNCH) X(GRAPH_DESTROY) X(SET_FLAG) X(AWAIT_FLAG) X(HELD_UPLOAD) \
    X(KERNEL_THROUGH_MEMORY)
/* clang-format on */
#define AS_ENUM(name) name,
typedef enum call { CALLS(AS_ENUM) } call;

typedef struct operation {
    call call;
    effect effect;
    unsigned variant; /* flags, a delay, or one of several equivalent functions */
} operation;

typedef struct outcome {
    CUresult result;
    uint64_t value;
} outcome;

typedef struct step {
    operation op;
    int thread, stream;
    int object;             /* the buffer, event or graph; for AWAIT_FUNCTION and AWAIT_FLAG, the step */
    int after[MAX_THREADS]; /* each thread's calls for the steps below this number must have returned */
    int node_count;
    operation nodes[MAX_NODES]; /* of a graph: a chain. For HELD_UPLOAD the first is what the host does meanwhile */
    outcome wanted;
} step;

typedef struct program {
    uint64_t seed;
    bool may_mirror; /* else kernels reach no host memory, unless the program allocates some for that */
    int thread_count, buffer_count, step_count;
    buffer buffers[MAX_BUFFERS];
    step steps[MAX_STEPS];
} program;

static inline bool is_on_device(memory_kind kind)
{
    return kind == DEVICE || kind == POOLED;
}

void program_generate(program *made, uint64_t seed);
void program_list(FILE *out, const program *listed, const outcome *outcomes);

/* `memory` holds each buffer's address. Returns the hash, for HASH. */
uint64_t effect_apply(const effect *applied, uint8_t *const memory[MAX_BUFFERS]);
uint64_t digest_add(uint64_t digest, uint64_t value);
