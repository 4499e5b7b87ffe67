/* Virtual memory management. */
#include <sys/mman.h>

#include "allocations.h"

static const size_t granule = GRANULE;

/* As PyTorch's expandable segments do: reserve more than the device has, then map and unmap piece by piece. */
CONTRACT(a_segment_grows_and_shrinks)
{
    const size_t reserved = (size_t)96 << 30, words = 3 * (size_t)GRANULE_WORDS;
    CUdeviceptr segment;
    CUmemGenericAllocationHandle pieces[3];
    MUST(cuMemAddressReserve(&segment, reserved, 0, 0, 0));
    for (size_t i = 0; i < OB_COUNT(pieces); i++) {
        pieces[i] = new_physical(granule, CU_MEM_HANDLE_TYPE_NONE);
        MUST(cuMemMap(segment + i * granule, granule, 0, pieces[i], 0));
    }
    MUST(set_access(segment, 3 * granule, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    uint32_t *host = malloc(words * 4);
    host_fill(host, words, 1);
    OK(cuMemcpyHtoD(segment, host, words * 4));
    OK(launch_add(NULL, segment, segment, words, 2));
    expect_filled(segment, words, 1, 2, NULL);

    OK(cuMemUnmap(segment + granule, 2 * granule));
    RETURNS(cuMemsetD8Async(segment + granule, 0, 4, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemcpyDtoH(host, segment + 2 * granule, 4), CUDA_ERROR_INVALID_VALUE);
    MUST(cuMemMap(segment + granule, granule, 0, pieces[2], 0));
    MUST(set_access(segment + granule, granule, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    EQUAL(read_word(segment + granule, NULL), pattern(1, 2 * (size_t)GRANULE_WORDS) + 2);
    OK(cuMemUnmap(segment, 2 * granule));
    for (size_t i = 0; i < OB_COUNT(pieces); i++)
        OK(cuMemRelease(pieces[i]));
    OK(cuMemAddressFree(segment, reserved));
    free(host);
}

/* As NCCL does: it keeps only the address, and finds the handle again to free it. */
CONTRACT(a_mapping_gives_back_its_handle)
{
    CUmemGenericAllocationHandle made = new_physical(granule, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR), found = 0;
    CUdeviceptr address = map_physical(made, granule);
    CUmemAllocationProp properties = {0};
    CUmemLocation location = on_device(0);
    unsigned long long access = 0;
    size_t size = 0;
    OK(cuMemRelease(made));
    OK(launch_fill(NULL, address, GRANULE_WORDS, 3));
    MUST(cuMemRetainAllocationHandle(&found, (void *)(address + 64)));
    EQUAL(found, made);
    OK(cuMemGetAllocationPropertiesFromHandle(&properties, found));
    EQUAL(properties.requestedHandleTypes, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    EQUAL(properties.location.type, CU_MEM_LOCATION_TYPE_DEVICE);
    OK(cuMemGetAllocationGranularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    EQUAL(size, granule);
    OK(cuMemGetAccess(&access, &location, address));
    EQUAL(access, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    expect_filled(map_physical(found, granule), GRANULE_WORDS, 3, 0, NULL);
    OK(cuMemRelease(found));
}

CONTRACT(host_and_kernels_use_a_mapping_of_host_memory)
{
    CUmemGenericAllocationHandle handle = new_physical_on_host(CU_MEM_HANDLE_TYPE_NONE);
    uint32_t *words = map_on_host(handle);
    CUdeviceptr address = (CUdeviceptr)words;
    host_fill(words, GRANULE_WORDS, 5);
    OK(launch_add(NULL, address, address, GRANULE_WORDS, 2));
    OK(cuCtxSynchronize());
    PATTERN(words, GRANULE_WORDS, 5, 2);
    RETURNS(cuMemUnmap(address, 4096), CUDA_ERROR_INVALID_VALUE);
    CUmemAccessDesc again = {on_host(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    RETURNS(cuMemSetAccess(address, 2 * granule, &again, 1), CUDA_ERROR_INVALID_VALUE);
    PATTERN(words, GRANULE_WORDS, 5, 2);
    host_fill(words, GRANULE_WORDS, 6);
    OK(cuMemUnmap(address, granule));
    PATTERN(map_on_host(handle), GRANULE_WORDS, 6, 0);
}

CONTRACT(physical_memory_runs_out_at_the_call)
{
    size_t total;
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, .location = on_device(0)};
    MUST(cuDeviceTotalMem(&total, 0));
    RETURNS(cuMemCreate(&handle, ob_align_up(2 * total, granule), &properties, 0), CUDA_ERROR_OUT_OF_MEMORY);
    RETURNS(cuMemCreate(&handle, granule + 4096, &properties, 0), CUDA_ERROR_INVALID_VALUE);
    OK(cuMemRelease(new_physical(granule, CU_MEM_HANDLE_TYPE_NONE)));
}

CONTRACT(a_reservation_keeps_clear_of_the_programs_memory)
{
    void *low = (void *)((uintptr_t)4 << 30);
    char *own = mmap(low, 4 * granule, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CUdeviceptr hint = ob_align_up((uintptr_t)own, granule), address = hint;
    OK(cuMemAddressReserve(&address, granule, 0, hint, 0));
    HOLDS(address - (uintptr_t)own >= 4 * granule);
}

CONTRACT_OF_OUTBOARD(an_allocation_handle_that_is_not_held_is_refused)
{
    CUmemGenericAllocationHandle released = new_physical(granule, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    CUmemGenericAllocationHandle wrong[] = {0, 8, released, released + 8};
    CUdeviceptr mapped = map_physical(released, granule), address;
    CUmemAllocationProp properties;
    int file;
    MUST(cuMemAddressReserve(&address, granule, 0, 0, 0));
    OK(cuMemRelease(released));
    for (size_t i = 0; i < OB_COUNT(wrong); i++) {
        note("handle %zu", i);
        RETURNS(cuMemMap(address, granule, 0, wrong[i], 0), CUDA_ERROR_INVALID_VALUE);
        RETURNS(cuMemRelease(wrong[i]), CUDA_ERROR_INVALID_VALUE);
        RETURNS(cuMemGetAllocationPropertiesFromHandle(&properties, wrong[i]), CUDA_ERROR_INVALID_VALUE);
        RETURNS(cuMemExportToShareableHandle(&file, wrong[i], CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
                CUDA_ERROR_INVALID_VALUE);
        RETURNS(cuMulticastAddDevice(wrong[i], 0), CUDA_ERROR_INVALID_VALUE);
        RETURNS(cuMulticastBindMem(wrong[i], 0, wrong[i], 0, granule, 0), CUDA_ERROR_INVALID_VALUE);
        RETURNS(cuMulticastBindAddr(wrong[i], 0, mapped, granule, 0), CUDA_ERROR_INVALID_VALUE);
        RETURNS(cuMulticastUnbind(wrong[i], 0, 0, granule), CUDA_ERROR_INVALID_VALUE);
    }
    OK(launch_fill(NULL, mapped, 16, 4));
    expect_filled(mapped, 16, 4, 0, NULL);
}

SUBJECT(describe_virtual_memory)
{
    CUdeviceptr base;
    MUST(cuMemAddressReserve(&base, 4 * granule, 0, 0, 0));
    CUdeviceptr address = base + granule;
    describe_pointer("reserved", address + 8, base);
    MUST(cuMemMap(address, granule, 0, new_physical(granule, CU_MEM_HANDLE_TYPE_NONE), 0));
    describe_pointer("mapped", address + 8, base);
    printf("set before access: %d\n", cuMemsetD8Async(address, 0, 4, NULL));
    MUST(set_access(address, granule, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    describe_pointer("accessible", address + 8, base);
    printf("set past its end: %d\n", cuMemsetD8Async(address, 0, granule + 4, NULL));
    printf("free: %d\n", cuMemFree(address));
    printf("access taken away: %d\n", set_access(address, granule, CU_MEM_ACCESS_FLAGS_PROT_NONE));
    describe_pointer("denied", address + 8, base);
    printf("unmap with holes: %d\n", cuMemUnmap(base, 4 * granule));
    describe_pointer("afterwards", address + 8, base);
}
