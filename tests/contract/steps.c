/* Steps like a framework's, for counting round trips. STEPS in the environment says how many to take. */
#include "allocations.h"

enum { LAYERS = 20, WORDS = 256 };

static struct {
    CUstream stream;
    CUkernel kernel;
    CUevent staged;
    CUdeviceptr weights, input;
    uint32_t *staging;
} model;

/* What PyTorch, cuBLAS and cuDNN ask around a launch. */
static CUfunction ask_hot_queries(void)
{
    CUcontext context;
    CUdevice device;
    CUfunction function = NULL;
    CUstreamCaptureStatus status;
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    const char *text;
    unsigned flags;
    size_t limit;
    int value;
    OK(cuCtxGetCurrent(&context));
    OK(cuCtxGetDevice(&device));
    OK(cuDevicePrimaryCtxGetState(device, &flags, &value));
    OK(cuDriverGetVersion(&value));
    OK(cuDeviceGet(&device, 0));
    OK(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    OK(cuGetErrorString(CUDA_SUCCESS, &text));
    OK(cuStreamIsCapturing(model.stream, &status));
    OK(cuCtxGetLimit(&limit, CU_LIMIT_STACK_SIZE));
    OK(cuKernelGetFunction(&function, model.kernel));
    OK(cuKernelGetAttribute(&value, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, model.kernel, device));
    OK(cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 60 << 10, model.kernel, device));
    OK(cuFuncGetAttribute(&value, CU_FUNC_ATTRIBUTE_NUM_REGS, function));
    OK(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(&value, function, 64, 0, 0));
    OK(cuPointerGetAttribute(&flags, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, model.weights));
    OK(cuPointerGetAttributes(2, attributes, (void *[]){&flags, &value}, (CUdeviceptr)model.staging));
    OK(cuPointerGetAttributes(2, attributes, (void *[]){&flags, &value}, (CUdeviceptr)&limit));
    CUresult staged = cuEventQuery(model.staged);
    HOLDS(staged == CUDA_SUCCESS || staged == CUDA_ERROR_NOT_READY);
    return function;
}

/* Adds LAYERS to each weight. The grid changes from step to step, as it does with a sequence's length. */
static void queue_step(uint32_t step)
{
    uint32_t batch[WORDS], one = 1;
    size_t count = WORDS;
    host_fill(batch, WORDS, step);
    OK(cuMemcpyHtoDAsync(model.input, batch, sizeof batch, model.stream));
    OK(cuMemcpyHtoDAsync(model.input, model.staging, sizeof batch, model.stream));
    OK(cuEventRecord(model.staged, model.stream));
    for (int layer = 0; layer < LAYERS; layer++) {
        CUfunction function = ask_hot_queries();
        void *parameters[] = {&model.weights, &model.weights, &count, &one};
        CUlaunchConfig config = {1 + step, 1, 1, 8, 1, 1, 0, model.stream, NULL, 0};
        OK(layer % 2 == 0 ? cuLaunchKernelEx(&config, (CUfunction)model.kernel, parameters, NULL)
                          : launch(function, 1 + step, 8, model.stream, parameters));
    }
    CUevent fence = new_event(CU_EVENT_DISABLE_TIMING);
    OK(cuMemsetD8Async(model.input, 0, 4, model.stream));
    OK(cuMemcpyDtoDAsync(model.input, model.weights, 4, model.stream));
    OK(cuEventRecord(fence, model.stream));
    OK(cuStreamWaitEvent(NULL, fence, 0));
    OK(cuEventDestroy(fence));
}

static void take_steps(void (*end_step)(uint32_t wanted))
{
    CUlibrary library;
    MUST(cuLibraryLoadData(&library, kernel_image, NULL, NULL, 0, NULL, NULL, 0));
    MUST(cuLibraryGetKernel(&model.kernel, library, "add"));
    model.stream = new_stream(CU_STREAM_NON_BLOCKING);
    model.staged = new_event(CU_EVENT_DISABLE_TIMING);
    model.weights = device_words(WORDS);
    model.input = device_words(WORDS);
    model.staging = pinned_words(WORDS + 1);
    uint32_t steps = steps_to_take();
    for (uint32_t step = 0; step < steps; step++) {
        queue_step(step);
        if (end_step != NULL)
            end_step((step + 1) * LAYERS);
    }
    EQUAL(read_word(model.input, model.stream), steps * LAYERS);
}

static void read_pageable(uint32_t wanted)
{
    EQUAL(read_word(model.input, model.stream), wanted);
}

static void read_pinned(uint32_t wanted)
{
    OK(cuMemcpyDtoHAsync(model.staging + WORDS, model.input, 4, model.stream));
    OK(cuStreamSynchronize(model.stream));
    EQUAL(model.staging[WORDS], wanted);
}

static void synchronize_twice(uint32_t wanted)
{
    (void)wanted;
    OK(cuCtxSynchronize());
    OK(cuStreamSynchronize(model.stream));
}

CONTRACT(steps_that_never_wait)
{
    take_steps(NULL);
}

CONTRACT(steps_that_read_a_pageable_result)
{
    take_steps(read_pageable);
}

CONTRACT(steps_that_read_a_pinned_result)
{
    take_steps(read_pinned);
}

CONTRACT(steps_that_synchronize_twice)
{
    take_steps(synchronize_twice);
}

static void read_and_upload(uint32_t wanted)
{
    uint32_t batch[WORDS] = {0};
    (void)wanted;
    OK(cuCtxSynchronize());
    OK(cuMemcpyHtoD(model.weights + sizeof wanted, batch, sizeof wanted));
    OK(cuMemcpyHtoDAsync(model.weights + sizeof wanted, batch, sizeof wanted, model.stream));
    OK(cuStreamSynchronize(model.stream));
}

CONTRACT(steps_that_synchronize_after_an_upload_too)
{
    take_steps(read_and_upload);
}
