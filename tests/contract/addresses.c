/* Programs whose address space is not the usual one. */
#include <sys/mman.h>
#include <sys/resource.h>

#include "contract.h"

enum { WORDS = 1 << 14, BYTES = WORDS * sizeof(uint32_t) };
#define GIB (UINT64_C(1) << 30)

static void *map_at(uint64_t address, size_t size, int access)
{
    void *got =
        mmap((void *)address, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE, -1, 0);
    if (!EQUAL(got, address))
        exit(EXIT_FAILURE);
    return got;
}

static void copy_through(uint32_t *host, CUdeviceptr device)
{
    host_fill(host, WORDS, 3);
    OK(cuMemcpy(device, (uintptr_t)host, BYTES));
    OK(launch_add(NULL, device, device, WORDS, 1));
    OK(cuMemcpy((uintptr_t)host, device, BYTES));
    PATTERN(host, WORDS, 3, 1);
}

static void use_each_kind_of_memory(bool with_pool)
{
    CUdeviceptr device = device_words(WORDS), managed;
    uint32_t *pinned = pinned_words(WORDS), *pageable = malloc(BYTES);
    copy_through(pageable, device);
    copy_through(pinned, device);
    OK(launch_fill(NULL, (uintptr_t)pinned, WORDS, 4));
    MUST(cuMemAllocManaged(&managed, BYTES, CU_MEM_ATTACH_GLOBAL));
    copy_through(pageable, managed);
    PATTERN(pinned, WORDS, 4, 0);
    OK(cuMemFree(managed));
    OK(cuMemFreeHost(pinned));
    if (with_pool) {
        MUST(cuMemAllocAsync(&device, BYTES, NULL));
        copy_through(pageable, device);
    }
    free(pageable);
}

/* Where a large Python heap, a JVM's and Go's lie; the second is where NVIDIA's driver starts its pools. */
SUBJECT_BEFORE_INIT(ordinary_memory_lies_low)
{
    const uint64_t places[] = {9 * GIB, 0x302000000, 28 * GIB, 0xc000000000};
    uint32_t *host[OB_COUNT(places)];
    for (size_t i = 0; i < OB_COUNT(places); i++)
        host[i] = map_at(places[i], BYTES, PROT_READ | PROT_WRITE);
    set_up();
    CUdeviceptr pooled;
    MUST(cuMemAllocAsync(&pooled, BYTES, NULL));
    for (size_t i = 0; i < OB_COUNT(places); i++) {
        note("at %p", (void *)host[i]);
        RETURNS(cuPointerGetAttribute(&(unsigned){0}, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, places[i]),
                CUDA_ERROR_INVALID_VALUE);
        copy_through(host[i], pooled);
    }
    copy_through(map_at(500 * GIB, BYTES, PROT_READ | PROT_WRITE), pooled);
    MUST(cuMemHostRegister(host[3], BYTES, 0));
    OK(launch_fill(NULL, places[3], WORDS, 6));
    OK(cuCtxSynchronize());
    PATTERN(host[3], WORDS, 6, 0);
}

SUBJECT_BEFORE_INIT(the_address_space_is_limited)
{
    EQUAL(setrlimit(RLIMIT_AS, &(struct rlimit){16 * GIB, 16 * GIB}), 0);
    set_up();
    use_each_kind_of_memory(true);
    for (int i = 0; i < 40; i++) { /* more than the limit, in all */
        void *pinned;
        MUST(cuMemAllocHost(&pinned, GIB / 2));
        OK(cuMemFreeHost(pinned));
    }
}

/* Takes all that a kernel with so many address bits would not have, as far as windows go. */
static void keep_only(unsigned bits)
{
    uint64_t top = UINT64_C(1) << bits;
    map_at(top / 2 + top / 8, (16 << 10) * GIB - top / 2 - top / 8, PROT_NONE);
    map_at((64 << 10) * GIB, (16 << 10) * GIB, PROT_NONE);
}

SUBJECT_BEFORE_INIT(there_are_42_address_bits)
{
    keep_only(42);
    set_up();
    use_each_kind_of_memory(true);
}

SUBJECT_BEFORE_INIT(there_are_39_address_bits)
{
    keep_only(39);
    set_up();
    use_each_kind_of_memory(false);
    RETURNS(cuMemAddressReserve(&(CUdeviceptr){0}, 200 * GIB, 0, 0, 0), CUDA_ERROR_OUT_OF_MEMORY);
}

SUBJECT_BEFORE_INIT(there_are_36_address_bits)
{
    keep_only(36);
    RETURNS(cuInit(0), CUDA_ERROR_DEVICE_UNAVAILABLE);
}

/* The driver keeps addresses for each context in its own zone, and for each pool in the window. */
SUBJECT(make_many_contexts_and_pools)
{
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE}};
    for (int i = 0; i < 20; i++) {
        CUmemoryPool pool;
        note("pool %d", i);
        MUST(cuMemPoolCreate(&pool, &properties));
        MUST(cuMemAllocFromPoolAsync(&(CUdeviceptr){0}, BYTES, pool, NULL));
    }
    for (int i = 0; i < 60; i++) {
        note("context %d", i);
        MUST(cuCtxCreate(&(CUcontext){NULL}, NULL, 0, 0));
        EQUAL(read_word(device_words(1), NULL), 0);
    }
}
