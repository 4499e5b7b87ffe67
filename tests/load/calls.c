/* One long session, whose every step gives back all that it took. */
#include "load.h"

enum { LAUNCHES_A_STEP = 200, WORDS = 256 };

static size_t calls;
#define COUNTED(call) (calls++, MUST(call))

static CUstream stream;
static CUdeviceptr state, words;
static uint32_t wanted_state, *pinned;
static atomic_size_t host_functions_run;

/* As in a framework, most calls around a launch are queries. */
static void launch_one(CUevent event, uint32_t value)
{
    CUcontext context;
    CUdevice device;
    CUstreamCaptureStatus capturing;
    unsigned type;
    COUNTED(cuCtxGetCurrent(&context));
    COUNTED(cuCtxGetDevice(&device));
    COUNTED(cuStreamIsCapturing(stream, &capturing));
    COUNTED(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, state));
    COUNTED(launch_fold(stream, state, value));
    wanted_state = wanted_state * 31 + value;
    if (value % 8 == 0)
        COUNTED(cuEventRecord(event, stream));
}

static void note_host_function(void *unused)
{
    (void)unused;
    host_functions_run++;
}

static void use_stream_and_memory(void)
{
    CUstream side;
    CUevent event;
    CUdeviceptr plain, pooled;
    COUNTED(cuStreamCreate(&side, CU_STREAM_NON_BLOCKING));
    COUNTED(cuEventCreate(&event, 0));
    COUNTED(cuMemAlloc(&plain, sizeof(uint32_t[WORDS])));
    COUNTED(cuMemAllocAsync(&pooled, sizeof(uint32_t[WORDS]), side));
    COUNTED(cuMemcpyHtoDAsync(pooled, pinned, sizeof(uint32_t[WORDS]), side));
    COUNTED(cuMemcpyDtoDAsync(plain, pooled, sizeof(uint32_t[WORDS]), side));
    COUNTED(cuMemFreeAsync(pooled, side));
    COUNTED(cuLaunchHostFunc(side, note_host_function, NULL));
    COUNTED(cuEventRecord(event, side));
    COUNTED(cuStreamWaitEvent(stream, event, 0));
    COUNTED(cuEventDestroy(event));
    COUNTED(cuStreamDestroy(side));
    COUNTED(cuMemFree(plain));
}

static void use_graph(void)
{
    CUgraph graph;
    CUgraphExec exec;
    COUNTED(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    COUNTED(cuMemsetD32Async(words, 1, WORDS, stream));
    COUNTED(cuStreamEndCapture(stream, &graph));
    COUNTED(cuGraphInstantiate(&exec, graph, 0));
    COUNTED(cuGraphLaunch(exec, stream));
    COUNTED(cuGraphExecDestroy(exec));
    COUNTED(cuGraphDestroy(graph));
}

static void use_module(void *unused)
{
    (void)unused;
    CUmodule loaded;
    CUfunction function;
    void *host;
    COUNTED(cuCtxSetCurrent(primary));
    COUNTED(cuModuleLoadData(&loaded, kernel_image));
    COUNTED(cuModuleGetFunction(&function, loaded, "nothing"));
    COUNTED(launch(function, 1, 1, CU_STREAM_PER_THREAD, NULL));
    COUNTED(cuModuleUnload(loaded));
    COUNTED(cuMemAllocHost(&host, 1));
    COUNTED(cuMemFreeHost(host));
}

static void take_step(size_t step)
{
    CUevent event;
    COUNTED(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    for (uint32_t i = 0; i < LAUNCHES_A_STEP; i++)
        launch_one(event, i);
    COUNTED(cuEventDestroy(event));
    use_stream_and_memory();
    if (step % 4 == 0) {
        use_graph();
        on_another_thread(use_module, NULL);
    }
    COUNTED(cuMemcpyDtoHAsync(pinned, state, sizeof *pinned, stream));
    COUNTED(cuStreamSynchronize(stream));
    EQUAL(*pinned, wanted_state);
    EQUAL(host_functions_run, step + 1);
}

SUBJECT(many_calls)
{
    stream = new_stream(CU_STREAM_NON_BLOCKING);
    state = device_words(1);
    words = device_words(WORDS);
    pinned = pinned_words(WORDS);
    for (size_t step = 0, wanted = 0, more; (more = next_count()) > 0;)
        for (wanted += more; calls < wanted && !any_failure();)
            take_step(step++);
}
