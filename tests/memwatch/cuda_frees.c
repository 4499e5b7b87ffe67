/* Frees CUDA memory in every way, and checks the events. With "late", CUDA starts before the hooks do. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "outboard/memory_events.h"

enum { SIZE = 3 << 20 };

static struct {
    ob_memory_event event;
    int frees, resets;
    bool still_allocated;
} seen;
static int failures;

static void expect(const char *what, const char *field, unsigned long long got, unsigned long long wanted)
{
    if (got != wanted)
        fprintf(stderr, "%s: %s is %#llx, wanted %#llx\n", what, field, got, wanted);
    failures += got != wanted;
}

#define OK(call) expect(#call, "the result", (call), 0)

static void record(const ob_memory_event *event, void *context)
{
    (void)context;
    seen.resets += event->kind == OB_MEMORY_CUDA_RESET;
    if (event->kind != OB_MEMORY_CUDA_FREE)
        return;
    unsigned type = 0;
    seen.still_allocated = cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, event->address) == 0;
    seen.event = *event;
    seen.frees++;
}

static void expect_event(const char *what, uintptr_t address, size_t size)
{
    expect(what, "the count of events", seen.frees, 1);
    expect(what, "the address", seen.event.address, address);
    expect(what, "the size", seen.event.size, size);
    expect(what, "whether the event came first", seen.still_allocated, true);
}

#define EXPECT_FREE(call, address, size) (seen.frees = 0, OK(call), expect_event(#call, (uintptr_t)(address), size))

static void free_through_runtime(void)
{
    void *memory = NULL;
    OK(cudaMalloc(&memory, SIZE));
    EXPECT_FREE(cudaFree(memory), memory, SIZE);
    OK(cudaMalloc(&memory, 1024));
    EXPECT_FREE(cudaFree(memory), memory, 1024);
    OK(cudaMallocManaged(&memory, SIZE, cudaMemAttachGlobal));
    EXPECT_FREE(cudaFree(memory), memory, SIZE);
    OK(cudaMallocHost(&memory, SIZE));
    EXPECT_FREE(cudaFreeHost(memory), memory, SIZE);
    OK(cudaMallocAsync(&memory, SIZE, NULL));
    OK(cudaDeviceSynchronize());
    EXPECT_FREE(cudaFreeAsync(memory, NULL), memory, SIZE);

    seen.frees = 0;
    OK(cudaFree(NULL));
    expect("cudaFree of no allocation", "whether it fails", cudaFree(&memory) != cudaSuccess, true);
    expect("cudaFree of no allocation", "the count of events", seen.frees, 0);
}

static void free_through_driver(void)
{
    CUresult (*frees[3])(CUdeviceptr) = {cuMemFree, dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuMemFree_v2")};
    OK(cuGetProcAddress("cuMemFree", (void **)&frees[2], CUDA_VERSION, 0, NULL));
    CUdeviceptr memory = 0;
    for (size_t i = 0; i < 3; i++) {
        OK(cuMemAlloc(&memory, SIZE + i * 512));
        EXPECT_FREE(frees[i](memory), memory, SIZE + i * 512);
    }

    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE}};
    CUmemGenericAllocationHandle handle = 0;
    size_t size = 0;
    OK(cuMemGetAllocationGranularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    OK(cuMemAddressReserve(&memory, size, 0, 0, 0));
    OK(cuMemCreate(&handle, size, &properties, 0));
    OK(cuMemMap(memory, size, 0, handle, 0));
    OK(cuMemSetAccess(memory, size, &(CUmemAccessDesc){properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
    EXPECT_FREE(cuMemUnmap(memory, size), memory, size);
    OK(cuMemRelease(handle));
    OK(cuMemAddressFree(memory, size));

    OK(cuDevicePrimaryCtxReset(0));
    expect("cuDevicePrimaryCtxReset", "the count of events", seen.resets, 1);
}

int main(int count, char **arguments)
{
    if (count > 1 && strcmp(arguments[1], "late") == 0)
        OK(cudaSetDevice(0));
    OK(!ob_memory_subscribe(record, NULL));
    OK(!ob_memory_install_hooks());
    free_through_runtime();
    free_through_driver();
    puts(failures == 0 ? "ok" : "failed");
    return failures != 0;
}
