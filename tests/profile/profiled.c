/* usage: profiled FAT_BINARY SCENE [COUNT]
 * Does something under recorder.c, for test_profile.py to judge. */
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/compiler.h"
#include "recorder.h"

enum { BYTES = 4096, STALL_MS = 30, THREADS = 4 };

static const char *image;
static unsigned count;
static CUcontext context;
static CUmodule module;
static CUdeviceptr memory;

static void use_device(CUdevice device)
{
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&context, device));
    MUST(cuCtxSetCurrent(context));
    MUST(cuModuleLoad(&module, image));
    MUST(cuMemAlloc(&memory, 2 * BYTES));
    MUST(cuMemsetD8(memory, 0, 2 * BYTES));
    MUST(cuCtxSynchronize());
}

static CUfunction function_named(const char *name)
{
    CUfunction function;
    MUST(cuModuleGetFunction(&function, module, name));
    return function;
}

static CUstream new_stream(void)
{
    CUstream stream;
    MUST(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

static void stall(CUstream stream)
{
    MUST(cuLaunchKernel(function_named("stall"), 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&(unsigned){STALL_MS}}, NULL));
}

static void fold(CUstream stream, uint32_t value)
{
    MUST(cuLaunchKernel(function_named("fold"), 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&memory, &value}, NULL));
}

static void print_folded(void)
{
    uint32_t word;
    MUST(cuMemcpyDtoH(&word, memory, sizeof word));
    printf("{\"kind\":\"folded\",\"value\":%u}\n", word);
}

static void finish(void)
{
    MUST(cuCtxSynchronize());
    mark("finished");
    stop_recording();
}

static void each_kind(void)
{
    static char pageable[BYTES];
    void *pinned;
    CUlibrary library;
    CUkernel nothing;
    use_device(0);
    MUST(cuMemAllocHost(&pinned, BYTES));
    MUST(cuLibraryLoadFromFile(&library, image, NULL, NULL, 0, NULL, NULL, 0));
    MUST(cuLibraryGetKernel(&nothing, library, "nothing"));
    CUstream stream = new_stream();
    uint32_t stream_id, context_id;
    fold(stream, 1); /* before the profile, and so not in it */
    start_recording();
    MUST(cuptiGetStreamIdEx(context, stream, 0, &stream_id));
    MUST(cuptiGetContextId(context, &context_id));
    printf("{\"kind\":\"ids\",\"stream\":%u,\"context\":%u}\n", stream_id, context_id);
    begin_operator(1);
    stall(stream);
    begin_operator(2);
    CUlaunchConfig config = {2, 3, 4, 5, 6, 7, 128, stream, NULL, 0};
    MUST(cuLaunchKernelEx(&config, (CUfunction)nothing, NULL, NULL));
    end_operator();
    MUST(cuMemsetD32Async(memory, 7, BYTES / 4, stream));
    end_operator();
    begin_operator(3);
    MUST(cuMemcpyHtoDAsync(memory, pinned, BYTES, stream));
    MUST(cuMemcpyDtoDAsync(memory + BYTES, memory, BYTES / 2, stream));
    MUST(cuMemcpyDtoHAsync(pinned, memory, BYTES / 4, stream));
    MUST(cuStreamSynchronize(stream));
    end_operator();
    MUST(cuMemcpyHtoD(memory, pageable, BYTES / 8));
    finish();
    fold(stream, 1);
    MUST(cuCtxSynchronize());
    MUST(cuptiActivityFlushAll(0));
}

static void launch_many(void)
{
    for (unsigned i = 0; i < count; i++) {
        begin_operator(i + 1);
        fold(NULL, i);
        end_operator();
    }
}

static void many(void)
{
    start_recording();
    use_device(0);
    launch_many();
    finish();
    print_folded();
}

static void afterwards(void)
{
    use_device(0);
    start_recording();
    finish();
    launch_many();
    MUST(cuCtxSynchronize());
}

static void unprofiled(void)
{
    use_device(0);
    stall(NULL);
    for (unsigned i = 0; i < count; i++)
        fold(NULL, i);
    print_folded();
}

static void *run_thread(void *number)
{
    MUST(cuCtxSetCurrent(context));
    CUstream stream = new_stream();
    begin_operator((uintptr_t)number);
    for (unsigned i = 0; i < count; i++) {
        MUST(cuLaunchKernel(function_named("nothing"), (uintptr_t)number, 1, 1, 1, 1, 1, 0, stream, NULL, NULL));
        if (i % 16 == 0)
            MUST(cuStreamSynchronize(stream));
        if (i % 64 == 0)
            MUST(cuptiActivityFlushAll(0));
    }
    end_operator();
    return NULL;
}

static void threads(void)
{
    use_device(0);
    start_recording();
    pthread_t started[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++)
        MUST(pthread_create(&started[i], NULL, run_thread, (void *)(i + 1))); // NOLINT(performance-no-int-to-ptr)
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(started[i], NULL);
    finish();
}

static CUgraph capture(CUstream stream, uint32_t value)
{
    CUgraph graph;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    stall(stream);
    MUST(cuMemsetD8Async(memory + BYTES, 1, BYTES, stream));
    fold(stream, value);
    MUST(cuStreamEndCapture(stream, &graph));
    return graph;
}

/* As PyTorch's: made before the profile, from a graph that is then destroyed. */
static void graphs(void)
{
    use_device(0);
    CUstream stream = new_stream();
    CUgraphExec exec;
    CUgraph graph = capture(stream, 1);
    MUST(cuGraphInstantiate(&exec, graph, 0));
    MUST(cuGraphDestroy(graph));
    start_recording();
    for (uint64_t number = 1; number <= 3; number++) {
        begin_operator(number);
        if (number == 3) {
            size_t nodes;
            MUST(cuGraphGetNodes(graph = capture(stream, 2), NULL, &nodes));
            printf("{\"kind\":\"captured\",\"nodes\":%zu}\n", nodes);
            MUST(cuGraphExecUpdate(exec, graph, &(CUgraphExecUpdateResultInfo){0}));
        }
        MUST(cuGraphLaunch(exec, stream));
        end_operator();
    }
    MUST(cuGraphExecDestroy(exec));
    finish();
    print_folded();
}

static void devices(void)
{
    start_recording();
    for (CUdevice device = 0; device < 2; device++) {
        use_device(device);
        begin_operator(device + 1);
        stall(NULL);
        end_operator();
        MUST(cuCtxSynchronize());
    }
    finish();
}

static void reset(void)
{
    use_device(0);
    start_recording();
    stall(NULL);
    MUST(cuDevicePrimaryCtxReset(0));
    use_device(0);
    fold(NULL, 1);
    finish();
}

static void parked(void)
{
    use_device(0);
    start_recording();
    stall(NULL);
    MUST(cuCheckpointProcessLock(getpid(), NULL));
    MUST(cuCheckpointProcessCheckpoint(getpid(), NULL));
    MUST(cuCheckpointProcessRestore(getpid(), NULL));
    MUST(cuCheckpointProcessUnlock(getpid(), NULL));
    fold(NULL, 1);
    finish();
}

static void fault(void)
{
    use_device(0);
    start_recording();
    stall(NULL);
    MUST(cuCtxSynchronize());
    MUST(cuptiActivityFlushAll(0));
    memory = 8;
    fold(NULL, 1);
    MUST(cuCtxSynchronize() != CUDA_ERROR_ILLEGAL_ADDRESS);
    stop_recording();
}

static void forked(void)
{
    use_device(0);
    start_recording();
    stall(NULL);
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        MUST(freopen("/dev/null", "w", stdout) == NULL);
        begin_operator(1);
        MUST(cuCtxSynchronize() != CUDA_ERROR_NOT_INITIALIZED);
        stop_recording();
        exit(EXIT_SUCCESS);
    }
    int status;
    MUST(waitpid(child, &status, 0) != child || status != 0);
    finish();
}

/* Goes on at each line of its input. */
static void paced(void)
{
    use_device(0);
    start_recording();
    for (int step = 0; step < 2; step++) {
        launch_many();
        mark("launched");
        getchar();
    }
    finish();
}

static void print_callback(void *argument, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *details)
{
    const CUpti_CallbackData *call = details;
    const cuLaunchKernel_params *launch = call->functionParams;
    uint32_t device;
    MUST(argument != &count || domain != CUPTI_CB_DOMAIN_DRIVER_API || id != CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel);
    MUST(call->context != context || cuptiGetDeviceId(call->context, &device) != CUPTI_SUCCESS || device != 0);
    if (call->callbackSite == CUPTI_API_ENTER)
        *call->correlationData = launch->blockDimX;
    else
        printf("{\"kind\":\"callback\",\"function\":\"%s\",\"name\":\"%s\",\"block\":%u,\"result\":%d,"
               "\"correlation\":%u}\n",
               call->functionName, call->symbolName, (unsigned)*call->correlationData,
               *(CUresult *)call->functionReturnValue, call->correlationId);
}

static void callbacks(void)
{
    use_device(0);
    CUpti_SubscriberHandle subscriber, second;
    MUST(cuptiSubscribe(&subscriber, print_callback, &count));
    MUST(cuptiSubscribe(&second, print_callback, NULL) != CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
    MUST(cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel));
    start_recording();
    fold(NULL, 1);
    MUST(cuLaunchKernel(function_named("nothing"), 1, 1, 1, 5000, 1, 1, 0, NULL, NULL, NULL) == CUDA_SUCCESS);
    MUST(cuptiUnsubscribe(subscriber));
    fold(NULL, 1);
    finish();
}

static void refusals(void)
{
    const char *name;
    for (int again = 0; again < 2; again++) {
        MUST(cuptiActivityEnableLatencyTimestamps(1) != CUPTI_ERROR_NOT_SUPPORTED);
        MUST(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_PC_SAMPLING) != CUPTI_ERROR_NOT_SUPPORTED);
    }
    MUST(cuptiGetResultString(CUPTI_ERROR_NOT_SUPPORTED, &name) || strcmp(name, "CUPTI_ERROR_NOT_SUPPORTED") != 0);
    MUST(cuptiActivityPopExternalCorrelationId(CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM0, NULL) !=
         CUPTI_ERROR_QUEUE_EMPTY);
    MUST(cuptiActivityPushExternalCorrelationId(99, 1) != CUPTI_ERROR_INVALID_PARAMETER);
    MUST(cuptiActivityRegisterCallbacks(NULL, NULL) != CUPTI_ERROR_INVALID_PARAMETER);
    MUST(cuptiGetDeviceId((CUcontext)&name, &count) != CUPTI_ERROR_INVALID_CONTEXT);
}

int main(int argument_count, char **arguments)
{
#define SCENE(name)                                                                                                    \
    {                                                                                                                  \
#name, name                                                                                                    \
    }
    static const struct {
        const char *name;
        void (*run)(void);
    } scenes[] = {SCENE(each_kind), SCENE(many),    SCENE(afterwards), SCENE(unprofiled), SCENE(threads),
                  SCENE(graphs),    SCENE(devices), SCENE(reset),      SCENE(fault),      SCENE(parked),
                  SCENE(forked),    SCENE(paced),   SCENE(refusals),   SCENE(callbacks)};
    for (size_t i = 0; argument_count >= 3 && i < OB_COUNT(scenes); i++) {
        if (strcmp(arguments[2], scenes[i].name) != 0)
            continue;
        image = arguments[1];
        count = argument_count > 3 ? (unsigned)strtoul(arguments[3], NULL, 10) : 0;
        scenes[i].run();
        return EXIT_SUCCESS;
    }
    return 2;
}
