/* Counts what calls cost, for test_costs.py to compare with the annotations. Each line is a function, the round trips
 * of one call, and whether it sent a message: 1, 0, or - if that was not measured. */
#include <dlfcn.h>

#include "contract.h"

enum { REPEATS = 200, SMALLEST_COMMAND = 8, WORDS = 64 };

typedef struct counters {
    uint64_t calls, round_trips, bytes_sent, others[4];
} counters;

static counters counted(void)
{
    counters now;
    ((void (*)(counters *))dlsym(RTLD_DEFAULT, "outboard_read_counters"))(&now);
    return now;
}

/* A round trip first, which takes along all that was posted. */
static uint64_t bytes_sent(void)
{
    size_t free, total;
    OK(cuMemGetInfo(&free, &total));
    return counted().bytes_sent;
}

#define NAME_OF(function) #function /* after cuda.h has chosen its version */

#define ONCE(function, ...)                                                                                            \
    do {                                                                                                               \
        uint64_t before = counted().round_trips;                                                                       \
        MUST(function(__VA_ARGS__));                                                                                   \
        printf("%s %d -\n", NAME_OF(function), (int)(counted().round_trips - before));                                 \
    } while (0)

/* Many times, so that the bytes of other messages do not matter. */
#define OFTEN(function, ...)                                                                                           \
    do {                                                                                                               \
        ONCE(function, __VA_ARGS__);                                                                                   \
        uint64_t sent = bytes_sent(), before = counted().round_trips;                                                  \
        for (int i = 0; i < REPEATS; i++)                                                                              \
            MUST(function(__VA_ARGS__));                                                                               \
        int trips = (int)(counted().round_trips - before + REPEATS - 1) / REPEATS;                                     \
        printf("%s %d %d\n", NAME_OF(function), trips, bytes_sent() - sent >= (uint64_t)REPEATS * SMALLEST_COMMAND);   \
    } while (0)

static int number;
static unsigned flags;
static size_t size;
static char text[WORDS];

static void ask_about_devices_and_contexts(void)
{
    CUcontext context;
    CUmoduleLoadingMode mode;
    OFTEN(cuDeviceGetCount, &number);
    OFTEN(cuDeviceGetAttribute, &number, CU_DEVICE_ATTRIBUTE_WARP_SIZE, 0);
    OFTEN(cuDeviceGetName, text, sizeof text, 0);
    OFTEN(cuDeviceGetPCIBusId, text, sizeof text, 0);
    OFTEN(cuDriverGetVersion, &number);
    OFTEN(cuModuleGetLoadingMode, &mode);
    OFTEN(cuDevicePrimaryCtxGetState, 0, &flags, &number);
    OFTEN(cuDevicePrimaryCtxRetain, &context, 0);
    OFTEN(cuCtxGetCurrent, &context);
    OFTEN(cuCtxSetCurrent, context);
    OFTEN(cuCtxGetDevice, &number);
    OFTEN(cuCtxGetLimit, &size, CU_LIMIT_STACK_SIZE);
    OFTEN(cuCtxSetCacheConfig, CU_FUNC_CACHE_PREFER_NONE);
    OFTEN(cuMemGetInfo, &size, &(size_t){0});
}

static void use_memory(CUstream stream, CUdeviceptr words)
{
    void *pinned;
    CUdeviceptr address;
    ONCE(cuMemAllocHost, &pinned, WORDS);
    OFTEN(cuMemHostGetFlags, &flags, pinned);
    OFTEN(cuMemGetAddressRange, &address, &size, words);
    OFTEN(cuMemsetD8, words, 1, WORDS);
    OFTEN(cuMemsetD32Async, words, 1, WORDS, stream);
    OFTEN(cuMemsetD2D16Async, words, WORDS, 1, 2, 2, stream);
    OFTEN(cuMemcpyDtoD, words, words + WORDS, WORDS);
    OFTEN(cuMemcpyHtoDAsync, words, text, WORDS, stream);
    for (size_t i = 0; i < 3; i++)
        ONCE(cuMemcpyDtoH, text, words + i * sizeof(int), sizeof(int));
    ONCE(cuMemcpyDtoHAsync, text, words, WORDS, stream);
    ONCE(cuMemcpyDtoHAsync, pinned, words, WORDS, stream);
    OFTEN(cuStreamWriteValue32, stream, words, 1, 0);
    OFTEN(cuStreamWaitValue32, stream, words, 1, CU_STREAM_WAIT_VALUE_EQ);
    MUST(launch_stall(stream, 50));
    ONCE(cuMemFreeHost, pinned);
    ONCE(cuMemAllocHost, &pinned, WORDS);
    ONCE(cuMemFreeHost, pinned);

    ONCE(cuPointerGetAttribute, &flags, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, words);
    ONCE(cuPointerGetAttribute, &size, CU_POINTER_ATTRIBUTE_BUFFER_ID, words);
    for (int i = 0; i < 3; i++)
        ONCE(cuMemAlloc, &address, 2 << 20);
    ONCE(cuMemFree, address);
    MUST(cuMemAllocAsync(&address, WORDS, stream)); /* which makes the pool grow */
    for (int i = 0; i < 2; i++) {
        ONCE(cuMemAllocAsync, &address, WORDS, stream);
        ONCE(cuMemFreeAsync, address, stream);
    }
    ONCE(cuMemAllocManaged, &address, 1 << 20, CU_MEM_ATTACH_GLOBAL);
    OFTEN(cuMemAdvise, address, WORDS, CU_MEM_ADVISE_SET_READ_MOSTLY, (CUmemLocation){CU_MEM_LOCATION_TYPE_HOST, 0});
    ONCE(cuMemFree, address);

    CUarray array;
    CUDA_ARRAY_DESCRIPTOR shape = {WORDS, 0, CU_AD_FORMAT_FLOAT, 1};
    ONCE(cuArrayCreate, &array, &shape);
    OFTEN(cuArray3DGetDescriptor, &(CUDA_ARRAY3D_DESCRIPTOR){0}, array);
    OFTEN(cuMemcpyDtoA, array, 0, words, WORDS);
    OFTEN(cuMemcpyHtoA, array, 0, text, WORDS);
    OFTEN(cuMemcpyAtoH, text, array, 0, WORDS);
    ONCE(cuArrayDestroy, array);
}

static void do_nothing(void *unused)
{
    (void)unused;
}

static void launch_and_wait(CUstream stream, CUfunction fold, void **parameters)
{
    OFTEN(cuFuncGetAttribute, &number, CU_FUNC_ATTRIBUTE_NUM_REGS, fold);
    OFTEN(cuOccupancyMaxActiveBlocksPerMultiprocessor, &number, fold, 32, 0);
    OFTEN(cuLaunchKernel, fold, 1, 1, 1, 1, 1, 1, 0, stream, parameters, NULL);
    OFTEN(cuLaunchCooperativeKernel, fold, 1, 1, 1, 1, 1, 1, 0, stream, parameters);
    OFTEN(cuLaunchHostFunc, stream, do_nothing, NULL);
    OFTEN(cuStreamSynchronize, stream);
    OFTEN(cuCtxSynchronize, );

    CUevent event;
    float milliseconds;
    ONCE(cuEventCreate, &event, 0);
    OK(launch_stall(stream, 100));
    OFTEN(cuEventRecord, event, stream);
    OFTEN(cuStreamWaitEvent, stream, event, 0);
    OFTEN(cuEventSynchronize, event);
    OFTEN(cuEventQuery, event);
    OFTEN(cuEventElapsedTime, &milliseconds, event, event);
    MUST(cuEventRecord(event, stream));
    while (cuEventQuery(event) == CUDA_ERROR_NOT_READY) {
    }
    ONCE(cuEventElapsedTime, &milliseconds, event, event);
    ONCE(cuEventDestroy, event);
}

static void use_a_graph(CUstream stream, CUfunction fold, void **parameters)
{
    CUgraph graph;
    CUgraphNode node;
    CUgraphExec exec;
    CUstreamCaptureStatus status;
    for (int i = 0; i < 2; i++) {
        ONCE(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
        OK(launch(fold, 1, 1, stream, parameters));
        OFTEN(cuStreamIsCapturing, stream, &status);
        ONCE(cuStreamEndCapture, stream, &graph);
        ONCE(cuGraphDestroy, graph);
    }
    CUDA_KERNEL_NODE_PARAMS kernel = {fold, 1, 1, 1, 1, 1, 1, .kernelParams = parameters};
    ONCE(cuGraphCreate, &graph, 0);
    for (int i = 0; i < 2; i++) {
        ONCE(cuGraphAddKernelNode, &node, graph, NULL, 0, &kernel);
        ONCE(cuGraphInstantiateWithFlags, &exec, graph, 0);
    }
    OFTEN(cuGraphKernelNodeGetParams, node, &(CUDA_KERNEL_NODE_PARAMS){0});
    OFTEN(cuGraphExecKernelNodeSetParams, exec, node, &kernel);
    OFTEN(cuGraphLaunch, exec, stream);
    ONCE(cuGraphExecDestroy, exec);
}

SUBJECT(a_sample_of_calls)
{
    CUstream stream;
    CUfunction fold;
    CUdeviceptr words = device_words(WORDS);
    void *parameters[] = {&words, &(uint32_t){1}};
    ask_about_devices_and_contexts();
    ONCE(cuStreamCreate, &stream, 0);
    OFTEN(cuStreamGetFlags, stream, &flags);
    OFTEN(cuModuleGetFunction, &fold, module, "fold");
    use_memory(stream, words);
    launch_and_wait(stream, fold, parameters);
    use_a_graph(stream, fold, parameters);
    ONCE(cuStreamDestroy, stream);
}
