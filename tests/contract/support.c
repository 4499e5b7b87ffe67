/* Short forms of what most contracts do. */
#include <pthread.h>
#include <unistd.h>

#include "contract.h"

__asm__(".section .rodata\n.balign 16\n.globl kernel_image\nkernel_image:\n.incbin \"" KERNEL_IMAGE "\"\n.previous");

CUcontext primary;
CUmodule module;
static CUfunction fill, add, fold, stall;
static atomic_bool gate_is_open;

uint32_t steps_or(uint32_t usual)
{
    const char *setting = getenv("STEPS");
    return setting != NULL ? strtoul(setting, NULL, 10) : usual;
}

CUfunction function_named(const char *name)
{
    CUfunction function;
    MUST(cuModuleGetFunction(&function, module, name));
    return function;
}

void set_up(void)
{
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&primary, 0));
    MUST(cuCtxSetCurrent(primary));
    MUST(cuModuleLoadData(&module, kernel_image));
    fill = function_named("fill");
    add = function_named("add");
    fold = function_named("fold");
    stall = function_named("stall");

    /* A kernel's first launch may wait for the whole context, and so for a closed gate. */
    CUdeviceptr state = device_words(1);
    MUST(launch_fold(NULL, state, 0));
    MUST(cuMemFree(state));
}

CUstream new_stream(unsigned flags)
{
    CUstream stream;
    MUST(cuStreamCreate(&stream, flags));
    return stream;
}

CUevent new_event(unsigned flags)
{
    CUevent event;
    MUST(cuEventCreate(&event, flags));
    return event;
}

CUdeviceptr device_words(size_t count)
{
    CUdeviceptr words;
    MUST(cuMemAlloc(&words, count * 4));
    MUST(cuMemsetD32(words, 0, count));
    MUST(cuStreamSynchronize(NULL));
    return words;
}

uint32_t *pinned_words(size_t count)
{
    void *words;
    MUST(cuMemAllocHost(&words, count * 4));
    return memset(words, 0, count * 4);
}

uint32_t read_word(CUdeviceptr address, CUstream stream)
{
    uint32_t word = 0xdeadbeef;
    OK(cuMemcpyDtoHAsync(&word, address, sizeof word, stream));
    OK(cuStreamSynchronize(stream));
    return word;
}

typedef struct errand {
    void (*run)(void *);
    void *argument;
} errand;

static void *run_errand(void *argument)
{
    const errand *task = argument;
    task->run(task->argument);
    return NULL;
}

void on_another_thread(void (*run)(void *), void *argument)
{
    pthread_t thread;
    errand task = {run, argument};
    if (EQUAL(pthread_create(&thread, NULL, run_errand, &task), 0))
        pthread_join(thread, NULL);
}

CUresult launch(CUfunction function, unsigned grid, unsigned block, CUstream stream, void **parameters)
{
    return cuLaunchKernel(function, grid, 1, 1, block, 1, 1, 0, stream, parameters, NULL);
}

CUresult launch_fill(CUstream stream, CUdeviceptr words, size_t count, uint32_t seed)
{
    return launch(fill, 8, 64, stream, (void *[]){&words, &count, &seed});
}

CUresult launch_add(CUstream stream, CUdeviceptr to, CUdeviceptr from, size_t count, uint32_t plus)
{
    return launch(add, 8, 64, stream, (void *[]){&to, &from, &count, &plus});
}

CUresult launch_fold(CUstream stream, CUdeviceptr state, uint32_t value)
{
    return launch(fold, 1, 1, stream, (void *[]){&state, &value});
}

CUresult launch_stall(CUstream stream, unsigned milliseconds)
{
    return launch(stall, 1, 1, stream, (void *[]){&milliseconds});
}

static void wait_at_gate(void *unused)
{
    (void)unused;
    for (int waited = 0; !gate_is_open && waited < 10000; waited++)
        usleep(1000);
    HOLDS(gate_is_open);
}

void close_gate(CUstream stream)
{
    gate_is_open = false;
    MUST(cuLaunchHostFunc(stream, wait_at_gate, NULL));
}

void open_gate(void)
{
    gate_is_open = true;
}
