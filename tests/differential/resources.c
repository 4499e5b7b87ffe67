#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "run.h"

__asm__(".section .rodata\n.balign 16\n.globl kernel_image\nkernel_image:\n.incbin \"" KERNEL_IMAGE "\"\n.previous");
extern const unsigned char kernel_image[];

resources lasting;
uint8_t *addresses[MAX_BUFFERS];
uint32_t *copied_flags, *mapped_flags;
CUdeviceptr *address_slots;

enum { FLAGS_SIZE = MAX_STEPS * sizeof(uint32_t) };

#define MUST(call) must(call, #call)

static void must(CUresult result, const char *what)
{
    if (result == CUDA_SUCCESS)
        return;
    fprintf(stderr, "differ: %s returned %d\n", what, result);
    exit(EXIT_FAILURE);
}

void resources_set_up(void)
{
    int devices;
    CUmodule module;
    CUmemoryPool pool;
    MUST(cuInit(0));
    MUST(cuDeviceGetCount(&devices));
    MUST(cuDevicePrimaryCtxRetain(&lasting.context, devices - 1));
    MUST(cuCtxSetCurrent(lasting.context));
    MUST(cuModuleLoadData(&module, kernel_image));
    MUST(cuModuleGetFunction(&lasting.fill, module, "fill"));
    MUST(cuModuleGetFunction(&lasting.fill_through, module, "fill_through"));
    MUST(cuModuleGetFunction(&lasting.add, module, "add"));
    MUST(cuModuleGetFunction(&lasting.stall, module, "stall"));
    MUST(cuModuleGetFunction(&lasting.await_word, module, "await_word"));
    MUST(cuMemAlloc(&lasting.one, sizeof(uint32_t)));
    MUST(cuMemcpyHtoD(lasting.one, &(uint32_t){1}, sizeof(uint32_t)));
    MUST(cuLaunchKernel(lasting.await_word, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&lasting.one, &(uint32_t){1}}, NULL));
    MUST(cuCtxSynchronize());
    MUST(cuMemAllocHost((void **)&copied_flags, FLAGS_SIZE));
    MUST(cuStreamCreate(&lasting.capturing, CU_STREAM_NON_BLOCKING));
    MUST(cuMemAlloc(&lasting.short_block, SHORT_BLOCK_SIZE));
    MUST(cuDeviceGetDefaultMemPool(&pool, devices - 1));
    MUST(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(cuuint64_t){UINT64_MAX}));
}

static CUresult allocate_on_host(const buffer *wanted, void **address)
{
    if (wanted->kind == PINNED || wanted->kind == MAPPED)
        return cuMemHostAlloc(address, wanted->size, wanted->kind == MAPPED ? CU_MEMHOSTALLOC_DEVICEMAP : 0);
    *address = mmap(NULL, wanted->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*address == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    return wanted->kind == REGISTERED ? cuMemHostRegister(*address, wanted->size, 0) : CUDA_SUCCESS;
}

/* Some blocks are much larger than what is used of them, as those get their addresses in another way. */
static size_t padded(size_t size)
{
    static _Atomic size_t count;
    size_t turn = count++;
    return turn % 4 == 0 ? size + ((32 + turn % 23) << 20) : size;
}

CUresult buffer_allocate(const buffer *wanted, CUstream stream, uint8_t **address)
{
    if (wanted->is_mapping)
        return mapping_make(wanted, address);
    CUdeviceptr device = 0;
    void *host = NULL;
    CUresult result = wanted->kind == DEVICE    ? cuMemAlloc(&device, padded(wanted->size))
                      : wanted->kind == POOLED  ? cuMemAllocAsync(&device, wanted->size, stream)
                      : wanted->kind == MANAGED ? cuMemAllocManaged(&device, wanted->size, CU_MEM_ATTACH_GLOBAL)
                                                : allocate_on_host(wanted, &host);
    *address = host != NULL ? host : (void *)(uintptr_t)device;
    return result;
}

CUresult buffer_free(const buffer *freed, CUstream stream, uint8_t *address)
{
    if (freed->is_mapping)
        return mapping_free(address);
    if (freed->kind == POOLED)
        return cuMemFreeAsync((uintptr_t)address, stream);
    if (freed->kind == DEVICE || freed->kind == MANAGED)
        return cuMemFree((uintptr_t)address);
    if (freed->kind == PINNED || freed->kind == MAPPED)
        return cuMemFreeHost(address);
    CUresult result = freed->kind == REGISTERED ? cuMemHostUnregister(address) : CUDA_SUCCESS;
    munmap(address, freed->size);
    return result;
}

/* A kept buffer with a given number is always of one kind. */
void resources_provide(const program *needer)
{
    static buffer kept[MAX_BUFFERS];
    MUST(cuMemFreeHost(mapped_flags)); /* so that each program's first use gives them a mirror */
    MUST(cuMemFree((CUdeviceptr)address_slots));
    mapped_flags = NULL;
    address_slots = NULL;
    if (needer->may_mirror && needer->seed % 2 == 0)
        MUST(cuMemAllocManaged((CUdeviceptr *)&address_slots, sizeof *address_slots * 2 * MAX_STEPS,
                               CU_MEM_ATTACH_GLOBAL));
    if (needer->may_mirror)
        MUST(cuMemHostAlloc((void **)&mapped_flags, FLAGS_SIZE, 0));
    if (mapped_flags != NULL)
        memset(mapped_flags, 0, FLAGS_SIZE);
    memset(copied_flags, 0, FLAGS_SIZE);
    for (int i = 0; i < MAX_BUFFERS; i++) {
        bool is_needed = i < needer->buffer_count && needer->buffers[i].is_kept;
        if (kept[i].is_kept && !is_needed)
            MUST(buffer_free(&kept[i], NULL, addresses[i]));
        if (is_needed && !kept[i].is_kept) {
            memory_kind kind = needer->buffers[i].kind;
            kept[i] = (buffer){kind, true, .size = kind == MAPPED ? SMALL_EXTENT : LARGE_EXTENT};
            MUST(buffer_allocate(&kept[i], NULL, &addresses[i]));
        }
        kept[i].is_kept = is_needed;
    }
}
