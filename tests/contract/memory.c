/* Allocations, and what the driver says about addresses. */
#include "contract.h"

static uint64_t attribute_of(CUdeviceptr address, CUpointer_attribute attribute)
{
    uint64_t value = 0;
    note("attribute %d", attribute);
    OK(cuPointerGetAttribute(&value, attribute, address));
    return value;
}

CONTRACT(allocations_check_their_arguments)
{
    CUdeviceptr address = device_words(1000), start = 0;
    size_t size = 0, pitch = 0;
    EQUAL(address % 256, 0);
    OK(cuMemGetAddressRange(&start, &size, address + 3999));
    EQUAL(start, address);
    EQUAL(size, 4000);
    RETURNS(cuMemAlloc(&start, 0), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemAlloc(NULL, 4), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemFree(address + 256), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemFreeHost(&size), CUDA_ERROR_INVALID_VALUE);
    OK(cuMemFree(0));
    OK(cuMemFree(address));
    RETURNS(cuMemFree(address), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemGetAddressRange(&start, &size, address), CUDA_ERROR_NOT_FOUND);
    OK(cuMemAllocPitch(&address, &pitch, 600, 7, 4));
    EQUAL(pitch, 1024);
    OK(cuMemFree(address));
}

CONTRACT(out_of_memory_harms_nothing)
{
    CUdeviceptr state = device_words(1), address;
    size_t available, total;
    OK(launch_fold(NULL, state, 1));
    MUST(cuMemGetInfo(&available, &total));
    RETURNS(cuMemAlloc(&address, total + (1 << 30)), CUDA_ERROR_OUT_OF_MEMORY);
    RETURNS(cuMemAlloc(&address, (size_t)1 << 50), CUDA_ERROR_OUT_OF_MEMORY);
    OK(launch_fold(NULL, state, 2));
    EQUAL(read_word(state, NULL), 33);
    for (int i = 0; i < 12; i++) { /* more than fits, unless each free takes effect */
        MUST(cuMemAlloc(&address, total / 10));
        OK(cuMemFree(address));
    }
}

CONTRACT(a_free_waits_for_work_on_the_memory)
{
    enum { WORDS = 1 << 19 };
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr doomed = device_words(WORDS), kept = device_words(WORDS);
    uint32_t *host = pinned_words(WORDS);
    OK(launch_stall(stream, 30));
    OK(launch_fill(stream, doomed, WORDS, 4));
    OK(launch_add(stream, kept, doomed, WORDS, 1));
    OK(cuMemFree(doomed));
    device_words(WORDS);
    OK(cuMemcpyDtoHAsync(host, kept, WORDS * 4, stream));
    OK(cuStreamSynchronize(stream));
    PATTERN(host, WORDS, 4, 1);
}

CONTRACT(pointers_describe_themselves)
{
    CUdeviceptr device = device_words(1 << 20), pinned = (CUdeviceptr)pinned_words(100), alias = 0;
    EQUAL(attribute_of(device + 8, CU_POINTER_ATTRIBUTE_MEMORY_TYPE), CU_MEMORYTYPE_DEVICE);
    EQUAL(attribute_of(device + 8, CU_POINTER_ATTRIBUTE_CONTEXT), primary);
    EQUAL(attribute_of(device + 8, CU_POINTER_ATTRIBUTE_DEVICE_POINTER), device + 8);
    EQUAL(attribute_of(device + 8, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL), 0);
    EQUAL(attribute_of(device + 8, CU_POINTER_ATTRIBUTE_IS_MANAGED), 0);
    EQUAL(attribute_of(device + 8, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR), device);
    EQUAL(attribute_of(device + 8, CU_POINTER_ATTRIBUTE_RANGE_SIZE), 4 << 20);
    EQUAL(attribute_of(pinned + 8, CU_POINTER_ATTRIBUTE_MEMORY_TYPE), CU_MEMORYTYPE_HOST);
    EQUAL(attribute_of(pinned + 8, CU_POINTER_ATTRIBUTE_HOST_POINTER), pinned + 8);
    EQUAL(attribute_of(pinned + 8, CU_POINTER_ATTRIBUTE_DEVICE_POINTER), pinned + 8);
    OK(cuMemHostGetDevicePointer(&alias, (void *)(pinned + 8), 0));
    EQUAL(alias, pinned + 8);

    uint64_t id = attribute_of(device, CU_POINTER_ATTRIBUTE_BUFFER_ID);
    OK(cuMemFree(device));
    HOLDS(attribute_of(device_words(1 << 20), CU_POINTER_ATTRIBUTE_BUFFER_ID) != id);

    note("an unknown address");
    unsigned type = 9;
    int ordinal = 9;
    CUcontext context = primary;
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_CONTEXT,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    RETURNS(cuPointerGetAttribute(&type, asked[0], (CUdeviceptr)&type), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemHostGetDevicePointer(&alias, &type, 0), CUDA_ERROR_INVALID_VALUE);
    OK(cuPointerGetAttributes(3, asked, (void *[]){&type, &context, &ordinal}, (CUdeviceptr)&type));
    EQUAL(type, 0);
    EQUAL(context, NULL);
    EQUAL(ordinal, CU_DEVICE_INVALID);
}

CONTRACT(registered_memory_is_pinned_until_unregistered)
{
    enum { WORDS = 10000 };
    static uint32_t words[WORDS];
    CUdeviceptr device = device_words(WORDS);
    RETURNS(cuMemHostUnregister(words), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    MUST(cuMemHostRegister(words, sizeof words, 0));
    RETURNS(cuMemHostRegister(words + 2000, 64, 0), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    EQUAL(attribute_of((CUdeviceptr)words, CU_POINTER_ATTRIBUTE_MEMORY_TYPE), CU_MEMORYTYPE_HOST);
    host_fill(words, WORDS, 3);
    OK(cuMemcpyHtoDAsync(device, words, sizeof words, NULL));
    OK(launch_add(NULL, device, device, WORDS, 2));
    OK(cuMemcpyDtoHAsync(words, device, sizeof words, NULL));
    OK(cuStreamSynchronize(NULL));
    OK(cuMemHostUnregister(words));
    PATTERN(words, WORDS, 3, 2);
    RETURNS(cuMemHostUnregister(words), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

CONTRACT(kernels_reach_pinned_and_managed_memory)
{
    enum { WORDS = 3000 };
    uint32_t *pinned = pinned_words(WORDS);
    CUdeviceptr managed;
    MUST(cuMemAllocManaged(&managed, WORDS * 4, CU_MEM_ATTACH_GLOBAL));
    EQUAL(attribute_of(managed, CU_POINTER_ATTRIBUTE_IS_MANAGED), 1);
    for (uint32_t round = 0; round < 2; round++) {
        host_fill(pinned, WORDS, round);
        OK(launch_add(NULL, managed, (CUdeviceptr)pinned, WORDS, 1));
        OK(launch_add(NULL, (CUdeviceptr)pinned, managed, WORDS, 1));
        OK(cuCtxSynchronize());
        PATTERN((uint32_t *)managed, WORDS, round, 1);
        PATTERN(pinned, WORDS, round, 2);
    }
    OK(cuMemFree(managed));
    OK(cuMemFreeHost(pinned));
}
