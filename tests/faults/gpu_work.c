/* usage: gpu_work STEP...
 * A CUDA program that checks every result, and prints "failed RESULT CALL" for a call that fails. The step `cut`
 * signals the relay in RELAY_PID. */
#include <cuda.h>
#include <outboard/store.h>
#include <pthread.h>
#include <signal.h>
#include <time.h>

#include "kernels/pattern.h"
#include "steps.h"

__asm__(".section .rodata\n.balign 16\nkernel_image:\n.incbin \"" KERNEL_IMAGE "\"\n.previous");
extern const unsigned char kernel_image[];

enum { SMALL = 1024, MEDIUM = 100 << 10, PIECE = 256 << 10, LARGE = 5 * PIECE }; /* in words */

#define BYTES(words) ((words) * sizeof(uint32_t))

#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        if (!succeeds(call, #call))                                                                                    \
            return false;                                                                                              \
    } while (0)

static CUfunction fill_kernel, add_kernel;

static bool succeeds(CUresult result, const char *call)
{
    if (result != CUDA_SUCCESS)
        printf("failed %d %s\n", result, call);
    return result == CUDA_SUCCESS;
}

static void expect(const uint32_t *words, size_t count, uint32_t seed, uint32_t plus)
{
    for (size_t i = 0; i < count; i++) {
        if (words[i] != pattern(seed, i) + plus) {
            printf("wrong word %zu of %zu, with seed %u\n", i, count, seed);
            exit(EXIT_WRONG);
        }
    }
}

/* Not used again for a long time, because a step that has failed may have left work that uses it. */
static uint32_t *pageable(size_t count, uint32_t seed)
{
    enum { ARENA = 16 * LARGE };
    static uint32_t arena[ARENA + LARGE];
    static _Atomic size_t used;
    uint32_t *words = arena + ((used += count) - count) % ARENA;
    host_fill(words, count, seed);
    return words;
}

static CUresult fill(CUdeviceptr words, size_t count, uint32_t seed, CUstream stream)
{
    return cuLaunchKernel(fill_kernel, 1, 1, 1, 32, 1, 1, 0, stream, (void *[]){&words, &count, &seed}, NULL);
}

static CUresult add(CUdeviceptr words, size_t count, uint32_t plus, CUstream stream)
{
    return cuLaunchKernel(add_kernel, 1, 1, 1, 32, 1, 1, 0, stream, (void *[]){&words, &words, &count, &plus}, NULL);
}

static bool expect_on_device(CUdeviceptr device, size_t count, uint32_t seed, uint32_t plus)
{
    uint32_t *back = pageable(count, 0);
    TRY(cuMemcpyDtoH(back, device, BYTES(count)));
    expect(back, count, seed, plus);
    return true;
}

/* What most steps use. */
typedef struct bench {
    CUstream stream;
    CUdeviceptr device;
    uint32_t *pinned;
} bench;

static bool set_up(bench *b, size_t count)
{
    TRY(cuStreamCreate(&b->stream, CU_STREAM_NON_BLOCKING));
    TRY(cuMemAlloc(&b->device, BYTES(count)));
    TRY(cuMemHostAlloc((void **)&b->pinned, BYTES(count), 0));
    return true;
}

static bool clear(const bench *b)
{
    TRY(cuMemFreeHost(b->pinned));
    TRY(cuMemFree(b->device));
    TRY(cuStreamDestroy(b->stream));
    return true;
}

static bool start(void)
{
    CUcontext context;
    TRY(cuInit(0));
    TRY(cuDevicePrimaryCtxRetain(&context, 0));
    TRY(cuCtxSetCurrent(context));
    return true;
}

static bool load_module(void)
{
    CUmodule module;
    CUlibrary library;
    CUkernel kernel;
    TRY(cuModuleLoadData(&module, kernel_image));
    TRY(cuModuleGetFunction(&fill_kernel, module, "fill"));
    TRY(cuLibraryLoadData(&library, kernel_image, NULL, NULL, 0, NULL, NULL, 0));
    TRY(cuLibraryGetKernel(&kernel, library, "add"));
    TRY(cuKernelGetFunction(&add_kernel, kernel));
    return true;
}

/* Up and down, pageable and pinned. */
static bool copy(size_t count)
{
    bench b;
    if (!set_up(&b, count))
        return false;
    TRY(cuMemcpyHtoDAsync(b.device, pageable(count, 1), BYTES(count), b.stream));
    TRY(cuMemcpyDtoHAsync(b.pinned, b.device, BYTES(count), b.stream));
    TRY(cuStreamSynchronize(b.stream));
    expect(b.pinned, count, 1, 0);
    for (size_t i = 0; i < count; i++)
        b.pinned[i] = (uint32_t)i % 7; /* compresses well */
    TRY(cuMemcpyHtoDAsync(b.device, b.pinned, BYTES(count), b.stream));
    TRY(cuStreamSynchronize(b.stream));
    uint32_t *back = pageable(count, 0);
    TRY(cuMemcpyDtoH(back, b.device, BYTES(count)));
    for (size_t i = 0; i < count; i++)
        back[i] += pattern(2, i) - (uint32_t)i % 7;
    expect(back, count, 2, 0);
    return clear(&b);
}

static bool copy_small(void)
{
    return copy(SMALL) && copy(MEDIUM);
}

static bool copy_pieces(void)
{
    return copy(PIECE + MEDIUM);
}

static bool copy_large(void)
{
    return copy(LARGE);
}

static bool launch(void)
{
    enum { LAUNCHES = 20 };
    bench b;
    if (!set_up(&b, SMALL))
        return false;
    TRY(fill(b.device, SMALL, 3, b.stream));
    for (int i = 0; i < LAUNCHES; i++)
        TRY(add(b.device, SMALL, 1, b.stream));
    TRY(cuCtxSynchronize());
    return expect_on_device(b.device, SMALL, 3, LAUNCHES) && clear(&b);
}

static bool wait_for_events(void)
{
    bench b;
    CUstream other;
    CUevent filled, copied;
    if (!set_up(&b, SMALL))
        return false;
    TRY(cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
    TRY(cuEventCreate(&filled, 0));
    TRY(cuEventCreate(&copied, 0));
    TRY(fill(b.device, SMALL, 4, b.stream));
    TRY(cuEventRecord(filled, b.stream));
    TRY(cuStreamWaitEvent(other, filled, 0));
    TRY(cuMemcpyDtoHAsync(b.pinned, b.device, BYTES(SMALL), other));
    TRY(cuEventRecord(copied, other));
    CUresult state;
    while ((state = cuEventQuery(copied)) == CUDA_ERROR_NOT_READY)
        nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
    TRY(state);
    expect(b.pinned, SMALL, 4, 0);
    TRY(cuEventSynchronize(filled));
    TRY(cuEventElapsedTime(&(float){0}, filled, copied));
    TRY(cuEventDestroy(filled));
    TRY(cuEventDestroy(copied));
    TRY(cuStreamDestroy(other));
    return clear(&b);
}

static void add_one_on_host(void *words)
{
    for (size_t i = 0; i < SMALL; i++)
        ((uint32_t *)words)[i]++;
}

/* Adds 3 to the device's words, by way of the host. */
static bool queue_detour(const bench *b)
{
    TRY(cuMemcpyDtoHAsync(b->pinned, b->device, BYTES(SMALL), b->stream));
    TRY(cuLaunchHostFunc(b->stream, add_one_on_host, b->pinned));
    TRY(cuMemcpyHtoDAsync(b->device, b->pinned, BYTES(SMALL), b->stream));
    TRY(add(b->device, SMALL, 2, b->stream));
    return true;
}

static bool call_host(void)
{
    bench b;
    if (!set_up(&b, SMALL))
        return false;
    TRY(fill(b.device, SMALL, 5, b.stream));
    if (!queue_detour(&b))
        return false;
    TRY(cuStreamSynchronize(b.stream));
    return expect_on_device(b.device, SMALL, 5, 3) && clear(&b);
}

static bool replay_graph(void)
{
    bench b;
    CUgraph graph;
    CUgraphExec exec;
    if (!set_up(&b, SMALL))
        return false;
    TRY(fill(b.device, SMALL, 6, b.stream));
    TRY(cuStreamBeginCapture(b.stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    bool is_queued = queue_detour(&b);
    TRY(cuStreamEndCapture(b.stream, &graph));
    if (!is_queued)
        return false;
    TRY(cuGraphInstantiate(&exec, graph, 0));
    TRY(cuGraphLaunch(exec, b.stream));
    TRY(cuGraphLaunch(exec, b.stream));
    TRY(cuStreamSynchronize(b.stream));
    TRY(cuGraphExecDestroy(exec));
    TRY(cuGraphDestroy(graph));
    return expect_on_device(b.device, SMALL, 6, 6) && clear(&b);
}

static bool share_memory(void)
{
    uint32_t *mapped;
    CUdeviceptr alias, managed;
    TRY(cuMemHostAlloc((void **)&mapped, BYTES(SMALL), CU_MEMHOSTALLOC_DEVICEMAP));
    TRY(cuMemHostGetDevicePointer(&alias, mapped, 0));
    TRY(cuMemAllocManaged(&managed, BYTES(SMALL), CU_MEM_ATTACH_GLOBAL));
    for (uint32_t seed = 7; seed <= 8; seed++) {
        host_fill(mapped, SMALL, seed);
        host_fill((uint32_t *)managed, SMALL, seed);
        TRY(add(alias, SMALL, 1, NULL));
        TRY(add(managed, SMALL, 2, NULL));
        TRY(cuCtxSynchronize());
        expect(mapped, SMALL, seed, 1);
        expect((uint32_t *)managed, SMALL, seed, 2);
    }
    TRY(cuMemFree(managed));
    TRY(cuMemFreeHost(mapped));
    return true;
}

/* Blocks of one size, which are allocated ahead, and one from a pool. All but that one are held to the end. */
static bool hold_memory(void)
{
    enum { BLOCK = 64 << 20, BLOCKS = 4 };
    CUdeviceptr block;
    for (int i = 0; i < BLOCKS; i++)
        TRY(cuMemAlloc(&block, BLOCK));
    TRY(cuMemAllocAsync(&block, BYTES(SMALL), NULL));
    TRY(fill(block, SMALL, 9, NULL));
    if (!expect_on_device(block, SMALL, 9, 0))
        return false;
    TRY(cuMemFreeAsync(block, NULL));
    return true;
}

/* Every other word, through an array and back. */
static bool copy_with_pitch(void)
{
    enum { ROWS = SMALL / 2, WORD = BYTES(1) };
    CUarray array;
    uint32_t *words = pageable(SMALL, 11), *back = pageable(SMALL, 11);
    for (size_t i = 0; i < SMALL; i += 2)
        back[i] = 0;
    TRY(cuArrayCreate(&array, &(CUDA_ARRAY_DESCRIPTOR){1, ROWS, CU_AD_FORMAT_UNSIGNED_INT32, 1}));
    TRY(cuMemcpy2D(&(CUDA_MEMCPY2D){.srcMemoryType = CU_MEMORYTYPE_HOST,
                                    .srcHost = words,
                                    .srcPitch = 2 * WORD,
                                    .dstMemoryType = CU_MEMORYTYPE_ARRAY,
                                    .dstArray = array,
                                    .WidthInBytes = WORD,
                                    .Height = ROWS}));
    TRY(cuMemcpy2D(&(CUDA_MEMCPY2D){.srcMemoryType = CU_MEMORYTYPE_ARRAY,
                                    .srcArray = array,
                                    .dstMemoryType = CU_MEMORYTYPE_HOST,
                                    .dstHost = back,
                                    .dstPitch = 2 * WORD,
                                    .WidthInBytes = WORD,
                                    .Height = ROWS}));
    expect(back, SMALL, 11, 0);
    TRY(cuArrayDestroy(array));
    return true;
}

static void *launch_on_thread(void *succeeded)
{
    *(bool *)succeeded = start() && launch();
    return NULL;
}

static bool launch_on_two_threads(void)
{
    pthread_t other;
    bool other_succeeded = false;
    if (pthread_create(&other, NULL, launch_on_thread, &other_succeeded) != 0)
        abort();
    bool succeeded = launch();
    return pthread_join(other, NULL) == 0 && other_succeeded && succeeded;
}

/* From the GPU to the store and back, inside the server. */
static bool pass_through_store(void)
{
    bench b;
    ob_store *store = NULL;
    if (!set_up(&b, 2 * SMALL))
        return false;
    TRY(fill(b.device, SMALL, 12, b.stream));
    ob_tensor out = {"weights", (void *)b.device, .type = {OB_TYPE_UINT, 32, 1}, 1, {OB_DEVICE_CUDA}, {SMALL}},
              in = out;
    in.data = (void *)(b.device + BYTES(SMALL));
    ob_store_call call = {sizeof call, .stream = b.stream};
    ob_store_result result = ob_store_open(NULL, &store);
    if (result == OB_STORE_OK && (result = ob_store_put(store, &out, 1, &call)) == OB_STORE_OK)
        result = ob_store_get(store, &in, 1, &call);
    if (result != OB_STORE_OK)
        printf("failed %d because %s\n", result, ob_last_error());
    ob_store_close(store);
    return result == OB_STORE_OK && expect_on_device((CUdeviceptr)in.data, SMALL, 12, 0) && clear(&b);
}

/* The link is cut with an upload and launches on their way. */
static bool cut(void)
{
    bench b;
    const char *relay = getenv("RELAY_PID");
    if (relay == NULL || !set_up(&b, MEDIUM))
        return false;
    TRY(cuMemcpyHtoDAsync(b.device, pageable(MEDIUM, 10), BYTES(MEDIUM), b.stream));
    TRY(add(b.device, SMALL, 0, b.stream));
    kill((pid_t)strtol(relay, NULL, 10), SIGUSR1);
    TRY(add(b.device, MEDIUM, 1, b.stream));
    TRY(cuStreamSynchronize(b.stream));
    return expect_on_device(b.device, MEDIUM, 10, 1) && clear(&b);
}

int main(int count, char **arguments)
{
    (void)count;
    static const step steps[] = {{"start", start},
                                 {"module", load_module},
                                 {"small", copy_small},
                                 {"pieces", copy_pieces},
                                 {"large", copy_large},
                                 {"launches", launch},
                                 {"events", wait_for_events},
                                 {"host", call_host},
                                 {"graph", replay_graph},
                                 {"shared", share_memory},
                                 {"hold", hold_memory},
                                 {"pitched", copy_with_pitch},
                                 {"threads", launch_on_two_threads},
                                 {"store", pass_through_store},
                                 {"cut", cut},
                                 {0}};
    return take_steps(steps, arguments + 1);
}
