#include "scenes.h"

#include <cuda.h>
#include <stdlib.h>
#include <string.h>

#include "fuzz.h"
#include "protocol/cuda/module.h"

#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        if ((call) != CUDA_SUCCESS)                                                                                    \
            return false;                                                                                              \
    } while (0)

#define IMAGE ".version 9.0"
enum { SIZE = 64, GRANULE = 2 << 20 };

static CUdeviceptr memory;
static CUstream stream;
static uint8_t pageable[SIZE];

static void do_nothing(void *unused)
{
    (void)unused;
}

static bool ask_about_device(void)
{
    char name[16];
    const char *text;
    size_t size;
    TRY(cuDeviceGetName(name, sizeof name, 0));
    TRY(cuDeviceGetPCIBusId(name, sizeof name, 0));
    TRY(cuGetErrorString(CUDA_ERROR_INVALID_VALUE, &text));
    fuzz_touch(text, strlen(text));
    TRY(cuMemGetInfo(&size, &size));
    TRY(cuCtxGetLimit(&size, CU_LIMIT_STACK_SIZE));
    TRY(cuPointerGetAttribute(&(unsigned long long){0}, CU_POINTER_ATTRIBUTE_BUFFER_ID, memory));
    TRY(cuPointerGetAttributes(1, &(CUpointer_attribute){CU_POINTER_ATTRIBUTE_SYNC_MEMOPS}, &(void *){&(unsigned){0}},
                               memory));
    TRY(cuLogsDumpToMemory(NULL, name, &(size_t){sizeof name}, 0));
    TRY(cuCoredumpGetAttribute(CU_COREDUMP_ENABLE_ON_EXCEPTION, &(bool){false}, &(size_t){sizeof(bool)}));
    return true;
}

static bool allocate(void)
{
    CUdeviceptr blocks[4], pooled, reserved;
    CUmemGenericAllocationHandle physical;
    for (size_t i = 0; i < OB_COUNT(blocks); i++) /* the later ones are spares */
        TRY(cuMemAlloc(&blocks[i], GRANULE));
    TRY(cuMemFree(blocks[3]));
    TRY(cuMemAllocPitch(&blocks[3], &(size_t){0}, 8, 2, 4));
    TRY(cuMemAllocAsync(&pooled, SIZE, stream));
    TRY(cuMemFreeAsync(pooled, stream));
    TRY(cuMemAddressReserve(&reserved, GRANULE, 0, 0, 0));
    TRY(cuMemCreate(&physical, GRANULE,
                    &(CUmemAllocationProp){CU_MEM_ALLOCATION_TYPE_PINNED, 0, {CU_MEM_LOCATION_TYPE_DEVICE}}, 0));
    TRY(cuMemMap(reserved, GRANULE, 0, physical, 0));
    TRY(cuMemUnmap(reserved, GRANULE));
    TRY(cuMemAddressFree(reserved, GRANULE));
    return true;
}

static bool copy(void)
{
    void *pinned;
    CUevent event;
    CUarray array;
    TRY(cuMemAllocHost(&pinned, SIZE));
    TRY(cuEventCreate(&event, 0));
    TRY(cuMemcpyHtoDAsync(memory, pinned, SIZE, stream));
    TRY(cuMemcpyDtoHAsync(pinned, memory, SIZE, stream));
    TRY(cuEventRecord(event, stream));
    TRY(cuEventSynchronize(event));
    TRY(cuEventElapsedTime(&(float){0}, event, event));
    TRY(cuMemcpyDtoH(pageable, memory, SIZE));
    TRY(cuArrayCreate(&array, &(CUDA_ARRAY_DESCRIPTOR){4, 4, CU_AD_FORMAT_FLOAT, 1}));
    TRY(cuMemcpyAtoH(pageable, array, 0, 8));
    TRY(cuMemcpy2D(&(CUDA_MEMCPY2D){.srcMemoryType = CU_MEMORYTYPE_ARRAY,
                                    .srcArray = array,
                                    .dstMemoryType = CU_MEMORYTYPE_HOST,
                                    .dstHost = pageable,
                                    .dstPitch = 16,
                                    .WidthInBytes = 8,
                                    .Height = 4}));
    TRY(cuLaunchHostFunc(stream, do_nothing, NULL));
    TRY(cuMemcpyHtoDAsync(memory, pinned, SIZE, stream));
    TRY(cuStreamSynchronize(stream));
    return true;
}

/* Only the server knows how many parameters there are, and how long. So there is room for any answer. */
static CUresult launch(CUfunction function, CUdeviceptr state)
{
    enum { MOST_WORDS = OB_MAX_PARAMETER_BYTES / sizeof(uint64_t) };
    static uint64_t first[MOST_WORDS], second[MOST_WORDS] = {5};
    first[0] = state;
    return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){first, second, NULL}, NULL);
}

static CUresult find(const char *name, CUfunction *function)
{
    CUmodule module;
    CUresult result = cuModuleLoadData(&module, IMAGE);
    return result == CUDA_SUCCESS ? cuModuleGetFunction(function, module, name) : result;
}

static bool load_code(void)
{
    char log[32];
    CUjit_option options[] = {CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES};
    void *values[] = {log, (void *)sizeof log}, *image;
    size_t size;
    const char *name;
    CUlinkState linker;
    CUlibrary library;
    CUkernel kernel;
    CUfunction function;
    TRY(cuLinkCreate(2, options, values, &linker));
    TRY(cuLinkAddData(linker, CU_JIT_INPUT_PTX, IMAGE, sizeof IMAGE, "input", 0, NULL, NULL));
    TRY(cuLinkComplete(linker, &image, &size));
    fuzz_touch(image, size);
    TRY(cuLibraryLoadData(&library, IMAGE, options, (void *[]){log, (void *)sizeof log}, 2, NULL, NULL, 0));
    TRY(cuLibraryGetKernel(&kernel, library, "fold"));
    TRY(cuKernelGetFunction(&function, kernel));
    TRY(cuFuncGetName(&name, function));
    fuzz_touch(name, strlen(name));
    TRY(cuFuncGetParamInfo(function, 1, &size, &size));
    TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor(&(int){0}, function, 32, 0));
    TRY(cuOccupancyMaxPotentialBlockSize(&(int){0}, &(int){0}, function, NULL, 0, 0));
    TRY(cuLibraryUnload(library));
    return true;
}

static bool share_host_memory(void)
{
    CUdeviceptr managed;
    CUfunction fold;
    TRY(cuMemAllocManaged(&managed, SIZE, CU_MEM_ATTACH_GLOBAL));
    TRY(find("fold", &fold));
    TRY(launch(fold, managed));
    TRY(cuCtxSynchronize());
    TRY(cuMemFree(managed));
    return true;
}

static bool capture(void)
{
    CUgraph graph;
    CUgraphExec exec;
    CUgraphNode nodes[2];
    const CUgraphNode *last = NULL; /* both stay as they are unless the capture is active */
    size_t count = 0;
    CUDA_KERNEL_NODE_PARAMS kernel;
    CUfunction fold;
    TRY(find("fold", &fold));
    TRY(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    TRY(launch(fold, memory));
    TRY(cuMemcpyDtoHAsync(pageable, memory, SIZE, stream));
    TRY(cuStreamGetCaptureInfo(stream, &(CUstreamCaptureStatus){0}, NULL, NULL, &last, NULL, &count));
    fuzz_touch(last, count * sizeof(CUgraphNode));
    TRY(cuStreamEndCapture(stream, &graph));
    TRY(cuGraphGetNodes(graph, nodes, &(size_t){OB_COUNT(nodes)}));
    TRY(cuGraphKernelNodeGetParams(nodes[0], &kernel));
    TRY(cuGraphMemcpyNodeGetParams(nodes[1], &(CUDA_MEMCPY3D){0}));
    TRY(cuGraphInstantiate(&exec, graph, 0));
    TRY(cuGraphExecUpdate(exec, graph, &(CUgraphExecUpdateResultInfo){0}));
    TRY(cuGraphLaunch(exec, stream));
    TRY(cuStreamSynchronize(stream));
    TRY(cuGraphDestroy(graph));
    return true;
}

static void hear_log(void *unused, CUlogLevel level, char *message, size_t length)
{
    (void)unused, (void)level;
    fuzz_touch(message, length);
}

static bool fail(void)
{
    CUfunction fold;
    TRY(cuLogsRegisterCallback(hear_log, NULL, NULL));
    TRY(find("fold", &fold));
    TRY(launch(fold, 0));
    return cuStreamSynchronize(stream) == CUDA_ERROR_ILLEGAL_ADDRESS;
}

static bool (*const scenes[])(void) = {ask_about_device, allocate, copy, load_code, share_host_memory, capture, fail};
const size_t fuzz_scene_count = OB_COUNT(scenes);

bool fuzz_play_scene(size_t index)
{
    CUcontext context;
    TRY(cuInit(0));
    TRY(cuDevicePrimaryCtxRetain(&context, 0));
    TRY(cuCtxSetCurrent(context));
    TRY(cuMemAlloc(&memory, SIZE));
    TRY(cuStreamCreate(&stream, 0));
    return scenes[index]();
}
