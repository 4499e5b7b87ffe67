/* Runs a grid on the CPU: one thread after another, until a barrier forces a block's threads to run side by side.
 *
 * The compiler calls the hooks at the end of this file before each load and store in a kernel. So a kernel faults on
 * whatever a GPU cannot reach, pageable memory included, and the process needs no signal handler. */
#include <cuda.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/compiler.h"
#include "code.h"

enum { MAX_THREADS = 1024, STACK_BYTES = 512 << 10 };

typedef struct block {
    const td_code *code;
    const unsigned char *parameters;
    unsigned size, started;
    _Atomic int fault;
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t released;
    unsigned running, waiting, generation;
    pthread_t helpers[MAX_THREADS];
    unsigned helper_count;
} block;

typedef struct lane {
    td_position position;
    block *block;
    void *escape[5];
    uintptr_t stack_top;
    td_span reachable[8];
    unsigned next_span;
} lane;

static _Thread_local lane self;

const td_position *td_thread_position(void)
{
    return &self.position;
}

void td_thread_fault(int error)
{
    self.block->fault = error;
    __builtin_longjmp(self.escape, 1);
}

/* Whoever reads the clock in a kernel is waiting, so let others have the core. */
uint64_t td_thread_clock(void)
{
    usleep(100);
    return (uint64_t)ob_now();
}

static td_shape place(unsigned index, td_shape shape)
{
    return (td_shape){index % shape.x, index / shape.x % shape.y, index / shape.x / shape.y};
}

static __attribute__((noinline)) void run_thread(void)
{
    self.stack_top = (uintptr_t)__builtin_frame_address(0);
    if (__builtin_setjmp(self.escape) == 0)
        self.block->code->run_thread(self.block->parameters);
}

static void release_if_all_wait(block *b)
{
    if (b->waiting == b->running) {
        b->waiting = 0;
        b->generation++;
        pthread_cond_broadcast(&b->released);
    }
}

static void leave_block(block *b)
{
    pthread_mutex_lock(&b->lock);
    b->running--;
    release_if_all_wait(b);
    pthread_mutex_unlock(&b->lock);
}

static void *run_helper(void *argument)
{
    self = *(lane *)argument;
    free(argument);
    run_thread();
    leave_block(self.block);
    return NULL;
}

static void start_helpers(block *b)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    b->running = 1 + b->size - b->started;
    while (b->started < b->size) {
        lane *helper = malloc(sizeof *helper);
        if (helper == NULL)
            abort();
        *helper = self;
        helper->position.thread_index = place(b->started++, self.position.block);
        if (pthread_create(&b->helpers[b->helper_count++], &attributes, run_helper, helper) != 0)
            abort();
    }
    pthread_attr_destroy(&attributes);
}

void td_thread_barrier(void)
{
    block *b = self.block;
    pthread_mutex_lock(&b->lock);
    if (b->running == 0)
        start_helpers(b);
    unsigned generation = b->generation;
    b->waiting++;
    release_if_all_wait(b);
    while (b->generation == generation)
        pthread_cond_wait(&b->released, &b->lock);
    pthread_mutex_unlock(&b->lock);
}

static void run_block(block *b)
{
    for (b->started = 0; b->started < b->size && b->fault == CUDA_SUCCESS;) {
        self.position.thread_index = place(b->started++, self.position.block);
        run_thread();
    }
    if (b->running > 0)
        leave_block(b);
    while (b->helper_count > 0)
        pthread_join(b->helpers[--b->helper_count], NULL);
}

int td_code_run(const td_code *code, td_shape grid, td_shape shape, const unsigned char *parameters)
{
    if (code->run_thread == NULL)
        return CUDA_SUCCESS;
    block b = {.code = code,
               .parameters = parameters,
               .size = shape.x * shape.y * shape.z,
               .lock = PTHREAD_MUTEX_INITIALIZER,
               .released = PTHREAD_COND_INITIALIZER};
    self = (lane){.position = {.grid = grid, .block = shape}, .block = &b};
    td_shape *at = &self.position.block_index;
    for (at->z = 0; at->z < grid.z; at->z++)
        for (at->y = 0; at->y < grid.y; at->y++)
            for (at->x = 0; at->x < grid.x && b.fault == CUDA_SUCCESS; at->x++)
                run_block(&b);
    self.block = NULL;
    return b.fault;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker and the compiler chose these. */
extern const char __ehdr_start[], _end[];

/* A thread's stack, its position and parameters, and this library's constants and variables. */
static bool is_own(uintptr_t address)
{
    return (address >= (uintptr_t)__builtin_frame_address(0) && address < self.stack_top) ||
           address - (uintptr_t)&self.position < sizeof self.position ||
           address - (uintptr_t)self.block->parameters < self.block->code->parameter_bytes ||
           (address >= (uintptr_t)__ehdr_start && address < (uintptr_t)_end);
}

static void check(uintptr_t address)
{
    for (size_t i = 0; i < OB_COUNT(self.reachable); i++)
        if (address >= self.reachable[i].start && address < self.reachable[i].end)
            return;
    if (self.block == NULL || is_own(address))
        return;
    if (!td_memory_reach(address, &self.reachable[self.next_span++ % OB_COUNT(self.reachable)]))
        td_thread_fault(CUDA_ERROR_ILLEGAL_ADDRESS);
}

#define HOOK(name)                                                                                                     \
    void __asan_##name##_noabort(uintptr_t address)                                                                    \
    {                                                                                                                  \
        check(address);                                                                                                \
    }
#define HOOKS(access)                                                                                                  \
    HOOK(access##1)                                                                                                    \
    HOOK(access##2)                                                                                                    \
    HOOK(access##4)                                                                                                    \
    HOOK(access##8)                                                                                                    \
    HOOK(access##16)                                                                                                   \
    void __asan_##access##N_noabort(uintptr_t address, size_t size)                                                    \
    {                                                                                                                  \
        check(address);                                                                                                \
        check(address + size - 1);                                                                                     \
    }

HOOKS(load)
HOOKS(store)

void __asan_handle_no_return(void)
{
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
