/* Hints about managed memory. The test driver lacks most of these calls, so test_host_memory.py runs them. */
#include "contract.h"

enum { PART = 2 << 20, SIZE = 2 * PART };

static const CUmemLocation gpu = {CU_MEM_LOCATION_TYPE_DEVICE, 0}, host = {CU_MEM_LOCATION_TYPE_HOST, 0};

static CUdeviceptr new_managed(void)
{
    CUdeviceptr memory;
    MUST(cuMemAllocManaged(&memory, SIZE, CU_MEM_ATTACH_GLOBAL));
    return memory;
}

static int attribute_of(CUdeviceptr start, size_t size, CUmem_range_attribute attribute)
{
    int value = 99;
    OK(cuMemRangeGetAttribute(&value, sizeof value, attribute, start, size));
    return value;
}

SUBJECT(advice_is_reported_back)
{
    CUdeviceptr memory = new_managed();
    EQUAL(attribute_of(memory, SIZE, CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION), CU_DEVICE_INVALID);
    OK(cuMemAdvise(memory, PART, CU_MEM_ADVISE_SET_READ_MOSTLY, gpu));
    EQUAL(attribute_of(memory, PART, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY), 1);
    EQUAL(attribute_of(memory, SIZE, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY), 0);
    OK(cuMemAdvise(memory, SIZE, CU_MEM_ADVISE_UNSET_READ_MOSTLY, gpu));
    EQUAL(attribute_of(memory, PART, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY), 0);

    OK(cuMemAdvise(memory, SIZE, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, gpu));
    OK(cuMemAdvise(memory + PART, PART, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, host));
    EQUAL(attribute_of(memory, PART, CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION), 0);
    EQUAL(attribute_of(memory, PART, CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_ID), 0);
    EQUAL(attribute_of(memory + PART, PART, CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION), CU_DEVICE_CPU);
    EQUAL(attribute_of(memory + PART, 1, CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE), CU_MEM_LOCATION_TYPE_HOST);
    EQUAL(attribute_of(memory, SIZE, CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION), CU_DEVICE_INVALID);

    int devices[2], read_mostly;
    OK(cuMemAdvise(memory, SIZE, CU_MEM_ADVISE_SET_ACCESSED_BY, gpu));
    OK(cuMemRangeGetAttributes(
        (void *[]){devices, &read_mostly}, (size_t[]){sizeof devices, sizeof read_mostly},
        (CUmem_range_attribute[]){CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY}, 2, memory,
        SIZE));
    SAME_BYTES(devices, ((int[]){0, CU_DEVICE_INVALID}), sizeof devices);
    EQUAL(read_mostly, 0);
    OK(cuMemAdvise(memory, 1, CU_MEM_ADVISE_UNSET_ACCESSED_BY, gpu));
    EQUAL(attribute_of(memory, SIZE, CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY), CU_DEVICE_INVALID);
}

SUBJECT(prefetches_are_reported_back_and_keep_the_data)
{
    CUdeviceptr memory = new_managed(), parts[] = {memory, memory + PART};
    size_t sizes[] = {PART, PART}, firsts[] = {0, 1};
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    host_fill((uint32_t *)memory, 1000, 1);
    EQUAL(attribute_of(memory, SIZE, CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION), CU_DEVICE_INVALID);
    OK(cuStreamAttachMemAsync(stream, memory, 0, CU_MEM_ATTACH_SINGLE));
    OK(cuMemPrefetchAsync(memory, SIZE, gpu, 0, stream));
    OK(launch_add(stream, memory, memory, 1000, 1));
    OK(cuStreamSynchronize(stream));
    EQUAL(attribute_of(memory, SIZE, CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION), 0);

    OK(cuMemPrefetchBatchAsync(parts, sizes, 2, (CUmemLocation[]){gpu, host}, firsts, 2, 0, stream));
    OK(cuStreamSynchronize(stream));
    EQUAL(attribute_of(parts[0], PART, CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE),
          CU_MEM_LOCATION_TYPE_DEVICE);
    EQUAL(attribute_of(parts[1], PART, CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION), CU_DEVICE_CPU);
    OK(cuMemDiscardBatchAsync(parts + 1, sizes, 1, 0, stream));
    OK(cuMemDiscardAndPrefetchBatchAsync(parts + 1, sizes, 1, (CUmemLocation[]){gpu}, firsts, 1, 0, stream));
    OK(cuStreamSynchronize(stream));
    PATTERN((uint32_t *)memory, 1000, 1, 1);
}

SUBJECT(bad_hints_are_refused)
{
    CUdeviceptr memory = new_managed(), device = device_words(1), unused;
    size_t size = SIZE;
    uint64_t too_wide;
    RETURNS(cuMemAllocManaged(&unused, 4, 0), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemAdvise(device, 4, CU_MEM_ADVISE_SET_READ_MOSTLY, gpu), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemAdvise(memory, SIZE, 77, gpu), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemPrefetchAsync(device, 4, gpu, 0, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemPrefetchAsync(memory, SIZE, gpu, 1, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemPrefetchAsync(memory, SIZE, (CUmemLocation){gpu.type, 99}, 0, NULL), CUDA_ERROR_INVALID_DEVICE);
    RETURNS(cuMemRangeGetAttribute(&too_wide, sizeof too_wide, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, memory, SIZE),
            CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemDiscardBatchAsync(&memory, &size, 1, 0, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuStreamAttachMemAsync(NULL, memory, 0, CU_MEM_ATTACH_SINGLE), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuStreamAttachMemAsync(NULL, memory, PART, CU_MEM_ATTACH_GLOBAL), CUDA_ERROR_INVALID_VALUE);
}
