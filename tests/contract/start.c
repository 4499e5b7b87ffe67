/* What a short start must not change. test_start.py runs these twice on one server, and counts their round trips. */
#include <dlfcn.h>
#include <unistd.h>

#include "contract.h"

#define MIB ((size_t)1 << 20)

static CUlibrary load_library(void)
{
    CUlibrary library;
    MUST(cuLibraryLoadData(&library, kernel_image, NULL, NULL, 0, NULL, NULL, 0));
    return library;
}

static CUkernel kernel_named(CUlibrary library, const char *name)
{
    CUkernel kernel;
    MUST(cuLibraryGetKernel(&kernel, library, name));
    return kernel;
}

static void print_clusters(CUfunction function)
{
    for (unsigned width = 1; width <= 20; width++) {
        CUlaunchAttribute cluster = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {width, 1, 1}};
        CUlaunchConfig config = {width, 1, 1, 128, 1, 1, 0, NULL, &cluster, 1};
        int clusters = -1;
        CUresult result = cuOccupancyMaxActiveClusters(&clusters, function, &config);
        printf("clusters of %u: %d %d\n", width, result, result == CUDA_SUCCESS ? clusters : 0);
    }
}

/* As cuBLAS does. Prints every answer, so that runs can be compared. */
static void probe(CUkernel kernel)
{
    CUfunction function;
    const char *name;
    int blocks, grid, block, value;
    size_t shared;
    MUST(cuKernelGetFunction(&function, kernel));
    MUST(cuKernelGetName(&name, kernel));
    for (int allowed = 48 << 10; allowed <= 64 << 10; allowed += 16 << 10) {
        OK(cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, allowed, kernel, 0));
        OK(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function, 128, 60 << 10));
        OK(cuOccupancyAvailableDynamicSMemPerBlock(&shared, function, 1, 128));
        OK(cuOccupancyMaxPotentialBlockSize(&grid, &block, function, NULL, 0, 0));
        printf("%s: %d %zu %d %d\n", name, blocks, shared, grid, block);
    }
    print_clusters(function);
    OK(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
    print_clusters(function);
    for (int attribute = 0; attribute < CU_FUNC_ATTRIBUTE_MAX; attribute++) {
        OK(cuFuncGetAttribute(&value, attribute, function));
        printf("%d ", value);
        OK(cuKernelGetAttribute(&value, attribute, kernel, 0));
        printf("%d\n", value);
    }
}

SUBJECT(a_start_like_a_frameworks)
{
    CUdeviceptr state = device_words(1);
    uint32_t wanted = 0;
    for (uint32_t value = 1; value <= 5; value++) {
        CUkernel fold = kernel_named(load_library(), "fold");
        OK(launch((CUfunction)fold, 1, 1, NULL, (void *[]){&state, &value}));
        wanted = wanted * 31 + value;
    }
    CUkernel count = kernel_named(load_library(), "count");
    probe(count);
    OK(launch((CUfunction)count, 2, 64, NULL, (void *[]){&state}));
    EQUAL(read_word(state, NULL), wanted + 128);
}

CONTRACT(a_refusal_comes_at_its_call_however_often_a_program_runs)
{
    CUlibrary library = load_library();
    CUkernel kernel;
    CUdeviceptr state = device_words(1);
    RETURNS(cuLibraryGetKernel(&kernel, library, "absent"), CUDA_ERROR_NOT_FOUND);
    kernel = kernel_named(library, "count");
    HOLDS(launch((CUfunction)kernel, 1, 256, NULL, (void *[]){&state}) != CUDA_SUCCESS);
    RETURNS(cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 1 << 30, kernel, 0),
            CUDA_ERROR_INVALID_VALUE);
    OK(launch((CUfunction)kernel, 1, 128, NULL, (void *[]){&state}));
    EQUAL(read_word(state, NULL), 128);
}

/* As a run-time compiler makes them. */
#define ONE_KERNEL(directive)                                                                                          \
    ".version 8.0\n.target sm_75\n.address_size 64\n.visible .entry nothing() " directive " { ret; }"

CONTRACT(an_image_with_one_kernel_is_used_at_once)
{
    CUlibrary library;
    CUmodule loaded;
    CUfunction function;
    MUST(cuLibraryLoadData(&library, ONE_KERNEL(""), NULL, NULL, 0, NULL, NULL, 0));
    CUkernel kernel = kernel_named(library, "nothing");
    OK(cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 60 << 10, kernel, 0));
    OK(cuLaunchKernel((CUfunction)kernel, 1, 1, 1, 32, 1, 1, 60 << 10, NULL, NULL, NULL));
    MUST(cuModuleLoadData(&loaded, ONE_KERNEL(".maxntid 64")));
    MUST(cuModuleGetFunction(&function, loaded, "nothing"));
    OK(launch(function, 1, 64, NULL, NULL));
    OK(cuCtxSynchronize());
}

CONTRACT(a_kernel_that_demands_its_block_refuses_another_at_the_call)
{
    CUmodule loaded;
    CUfunction function;
    MUST(cuModuleLoadData(&loaded, ONE_KERNEL(".reqntid 128")));
    MUST(cuModuleGetFunction(&function, loaded, "nothing"));
    for (int round = 0; round < 2; round++) {
        RETURNS(launch(function, 1, 64, NULL, NULL), CUDA_ERROR_INVALID_VALUE);
        OK(launch(function, 1, 128, NULL, NULL));
    }
    OK(cuCtxSynchronize());
}

static CUfunction through_module(CUlibrary library, const char *name)
{
    CUmodule loaded;
    CUfunction function;
    MUST(cuLibraryGetModule(&loaded, library));
    MUST(cuModuleGetFunction(&function, loaded, name));
    return function;
}

CONTRACT(a_kernel_has_one_handle_however_it_is_found)
{
    for (int module_first = 0; module_first < 2; module_first++) {
        CUlibrary library = load_library();
        CUfunction function, early = module_first ? through_module(library, "fold") : NULL;
        CUkernel kernel = kernel_named(library, "fold");
        OK(cuKernelGetFunction(&function, kernel));
        HOLDS(function == (module_first ? early : through_module(library, "fold")));
        HOLDS(kernel == kernel_named(library, "fold"));
        OK(cuLibraryUnload(library));
    }
}

CONTRACT(finding_a_kernel_does_not_wait_for_the_device)
{
    CUlibrary library = load_library();
    CUdeviceptr state = device_words(1);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    close_gate(stream);
    CUkernel kernel = kernel_named(library, "count");
    open_gate();
    OK(launch((CUfunction)kernel, 1, 3, stream, (void *[]){&state}));
    EQUAL(read_word(state, stream), 3);
}

static size_t free_memory(void)
{
    size_t free, total;
    MUST(cuMemGetInfo(&free, &total));
    return free;
}

enum { BLOCKS = 40 };

static void allocate_blocks(CUdeviceptr *blocks, size_t count)
{
    for (size_t i = 0; i < count; i++)
        MUST(cuMemAlloc(&blocks[i], 2 * MIB));
}

CONTRACT(blocks_of_one_size_are_each_an_allocation)
{
    CUdeviceptr blocks[BLOCKS];
    allocate_blocks(blocks, BLOCKS);
    for (uint32_t i = 0; i < BLOCKS; i++)
        OK(cuMemsetD32(blocks[i], i, 2 * MIB / 4));
    for (uint32_t i = 0; i < BLOCKS; i++) {
        CUdeviceptr start;
        CUipcMemHandle handle;
        OK(cuPointerGetAttribute(&start, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, blocks[i] + MIB));
        EQUAL(start, blocks[i]);
        if (i % 8 == 3)
            OK(cuIpcGetMemHandle(&handle, blocks[i]));
        EQUAL(read_word(blocks[i] + 2 * MIB - 4, NULL), i);
        OK(cuMemFree(blocks[i]));
    }
    allocate_blocks(blocks, 3);
    MUST(cuDevicePrimaryCtxReset(0));
    MUST(cuDevicePrimaryCtxRetain(&primary, 0));
    MUST(cuCtxSetCurrent(primary));
    allocate_blocks(blocks, 1);
    OK(cuMemsetD32(blocks[0], 7, 1));
    EQUAL(read_word(blocks[0], NULL), 7);
}

CONTRACT(a_capture_refuses_even_an_expected_allocation)
{
    CUdeviceptr blocks[3];
    CUgraph graph;
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    allocate_blocks(blocks, 2);
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    RETURNS(cuMemAlloc(&blocks[2], 2 * MIB), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    RETURNS(cuStreamEndCapture(stream, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

/* These count bytes, and so need the device to themselves. */

SUBJECT(spare_blocks_count_as_free_and_give_way)
{
    CUdeviceptr blocks[BLOCKS], rest;
    size_t before = free_memory();
    allocate_blocks(blocks, BLOCKS);
    size_t after = free_memory();
    EQUAL(before - after, BLOCKS * 2 * MIB);
    RETURNS(cuMemAlloc(&rest, after + 2 * MIB), CUDA_ERROR_OUT_OF_MEMORY);
    for (size_t i = 0; i < BLOCKS; i++)
        OK(cuMemFree(blocks[i]));
    allocate_blocks(blocks, BLOCKS);
    OK(cuMemAlloc(&rest, after));
    EQUAL(free_memory(), 0);
}

static uint64_t round_trips(void)
{
    uint64_t counters[16];
    void (*read_counters)(uint64_t *) = dlsym(RTLD_DEFAULT, "outboard_read_counters");
    read_counters(counters);
    return counters[1];
}

/* A spare shows only to a program that guesses its address. */
static bool is_allocated(CUdeviceptr address)
{
    unsigned type;
    return cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) == CUDA_SUCCESS &&
           type == CU_MEMORYTYPE_DEVICE;
}

static unsigned allocated_around(CUdeviceptr address)
{
    unsigned count = 0;
    for (CUdeviceptr guess = address - 64 * MIB; guess < address + 64 * MIB; guess += 2 * MIB)
        count += is_allocated(guess);
    return count;
}

SUBJECT(spare_blocks_go_back_by_themselves)
{
    CUdeviceptr blocks[4];
    allocate_blocks(blocks, OB_COUNT(blocks));
    unsigned at_first = allocated_around(blocks[3]);
    note("%u blocks at first", at_first);
    for (int tries = 0; tries < 300 && allocated_around(blocks[3]) > OB_COUNT(blocks); tries++)
        usleep(100000);
    WITHIN(allocated_around(blocks[3]), 1, OB_COUNT(blocks));
    HOLDS(is_allocated(blocks[3]));
}

SUBJECT(nothing_is_loaded_ahead_on_a_full_device)
{
    CUdeviceptr most;
    MUST(cuMemAlloc(&most, free_memory() - 100 * MIB));
    CUlibrary library = load_library();
    uint64_t before = round_trips();
    load_library();
    kernel_named(library, "fold");
    WITHIN(round_trips() - before, 2, 3);
}
