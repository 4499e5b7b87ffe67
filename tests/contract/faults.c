/* A kernel that touches a bad address. */
#include <unistd.h>

#include "contract.h"

#define FAULT CUDA_ERROR_ILLEGAL_ADDRESS

static void queue_fault(CUstream stream)
{
    OK(launch_fold(stream, device_words(1), 0));
    OK(launch_stall(stream, 300));
    OK(launch_fold(stream, 16, 0));
}

CONTRACT(a_fault_is_sticky)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1), address;
    CUevent event = new_event(CU_EVENT_DEFAULT);
    uint32_t word = 0;
    queue_fault(stream);
    RETURNS(cuStreamSynchronize(stream), FAULT);
    RETURNS(cuStreamSynchronize(stream), FAULT);
    RETURNS(cuStreamSynchronize(other), FAULT);
    RETURNS(cuStreamQuery(other), FAULT);
    RETURNS(cuCtxSynchronize(), FAULT);
    RETURNS(launch_fold(other, state, 1), FAULT);
    RETURNS(cuMemcpyHtoDAsync(state, &word, 4, other), FAULT);
    RETURNS(cuMemcpyDtoH(&word, state, 4), FAULT);
    RETURNS(cuMemsetD32Async(state, 0, 1, other), FAULT);
    RETURNS(cuEventRecord(event, other), FAULT);
    RETURNS(cuMemAlloc(&address, 4), FAULT);
    RETURNS(cuMemFree(state), FAULT);
    RETURNS(cuStreamCreate(&other, 0), FAULT);

    int count;
    CUcontext context;
    OK(cuDeviceGetCount(&count));
    OK(cuCtxGetCurrent(&context));
}

CONTRACT(polling_finds_a_fault)
{
    CUevent event = new_event(CU_EVENT_DISABLE_TIMING);
    queue_fault(NULL);
    CUresult result = cuEventRecord(event, NULL);
    if (result == CUDA_SUCCESS)
        for (int polls = 0; (result = cuEventQuery(event)) == CUDA_ERROR_NOT_READY && polls < 10000; polls++)
            usleep(1000);
    RETURNS(result, FAULT);
}

CONTRACT(a_download_finds_a_fault)
{
    CUdeviceptr state = device_words(1);
    uint32_t word;
    queue_fault(NULL);
    RETURNS(cuMemcpyDtoH(&word, state, sizeof word), FAULT);
}

static atomic_int host_function_calls, callback_status = -1;

static void count_call(void *unused)
{
    (void)unused;
    host_function_calls++;
}

static void keep_status(CUstream stream, CUresult status, void *unused)
{
    (void)stream;
    (void)unused;
    callback_status = (int)status;
}

CONTRACT(after_a_fault_callbacks_run_and_host_functions_do_not)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    close_gate(stream);
    OK(launch_fold(stream, 16, 0));
    OK(cuLaunchHostFunc(stream, count_call, NULL));
    OK(cuStreamAddCallback(stream, keep_status, NULL, 0));
    open_gate();
    RETURNS(cuStreamSynchronize(stream), FAULT);
    for (int polls = 0; callback_status < 0 && polls < 5000; polls++)
        usleep(1000);
    EQUAL(callback_status, FAULT);
    EQUAL(host_function_calls, 0);
}

/* The fault comes while the calls before the callback are still being queued. */
CONTRACT(a_callback_that_was_accepted_runs_whenever_the_fault_came)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1);
    OK(launch_fold(stream, state, 0));
    OK(launch_stall(stream, 100));
    OK(launch_fold(stream, 16, 0));
    for (int i = 0; i < 5000; i++)
        launch_fold(stream, state, 0);
    CUresult added = cuStreamAddCallback(stream, keep_status, NULL, 0);
    RETURNS(cuStreamSynchronize(stream), FAULT);
    for (int polls = 0; added == CUDA_SUCCESS && callback_status < 0 && polls < 5000; polls++)
        usleep(1000);
    EQUAL(added == CUDA_SUCCESS ? callback_status : (int)added, FAULT);
}

CONTRACT(kernels_cannot_reach_pageable_memory)
{
    static uint32_t word;
    int reachable = 0;
    OK(cuDeviceGetAttribute(&reachable, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS, 0));
    OK(launch_fold(NULL, (CUdeviceptr)&word, 1));
    RETURNS(cuCtxSynchronize(), reachable ? CUDA_SUCCESS : FAULT);
    EQUAL(word, reachable);
}
