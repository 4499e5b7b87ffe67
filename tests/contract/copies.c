/* Copies and memsets. */
#include "contract.h"

enum { LARGEST = (20 << 20) + 5, MARGIN = 16, ROOM = LARGEST + 2 * MARGIN + 3 };

/* Each size goes up, across and down at odd offsets, through each family of calls in turn. */
static void round_trips(uint8_t *source, uint8_t *back)
{
    static const size_t sizes[] = {1,     3,     4,     63,     4095,          4096,    4097,          16385,
                                   65535, 65536, 65537, 300001, (1 << 20) - 1, 1 << 20, (4 << 20) + 1, LARGEST};
    static const uint8_t zeros[MARGIN];
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr first = device_words(ROOM / 4) + 1, second = device_words(ROOM / 4) + 2;
    for (unsigned round = 0; round < 4 * OB_COUNT(sizes); round++) {
        size_t size = sizes[round / 4];
        uint8_t *from = source + 3, *to = back + MARGIN;
        note("%zu bytes, family %u", size, round % 4);
        host_fill((uint32_t *)source, size / 4 + 2, round);
        memset(back, 0, size + 2 * MARGIN);
        if (round % 4 == 0) {
            OK(cuMemcpyHtoD(first, from, size));
            OK(cuMemcpyDtoD(second, first, size));
            OK(cuMemcpyDtoH(to, second, size));
        } else if (round % 4 == 1) {
            OK(cuMemcpy(first, (CUdeviceptr)from, size));
            OK(cuMemcpy(second, first, size));
            OK(cuMemcpy((CUdeviceptr)to, second, size));
        } else if (round % 4 == 2) {
            OK(cuMemcpyHtoDAsync(first, from, size, stream));
            OK(cuMemcpyDtoDAsync(second, first, size, stream));
            OK(cuMemcpyDtoHAsync(to, second, size, stream));
            OK(cuStreamSynchronize(stream));
        } else {
            OK(cuMemcpyAsync(first, (CUdeviceptr)from, size, stream));
            OK(cuMemcpyAsync(second, first, size, stream));
            OK(cuMemcpyAsync((CUdeviceptr)to, second, size, stream));
            OK(cuStreamSynchronize(stream));
        }
        SAME_BYTES(to, from, size);
        SAME_BYTES(back, zeros, MARGIN);
        SAME_BYTES(to + size, zeros, MARGIN);
    }
}

CONTRACT(pageable_copies_of_many_sizes)
{
    static uint32_t source[ROOM / 4], back[ROOM / 4];
    round_trips((uint8_t *)source, (uint8_t *)back);
}

CONTRACT(pinned_copies_of_many_sizes)
{
    round_trips((uint8_t *)pinned_words(ROOM / 4), (uint8_t *)pinned_words(ROOM / 4));
}

CONTRACT(a_copy_out_of_range_fails_at_once_and_is_not_sticky)
{
    static uint8_t host[(2 << 20) + 1];
    const size_t size = sizeof host - 1;
    CUdeviceptr device = device_words(size / 4), larger = device_words(size);
    RETURNS(cuMemcpyHtoDAsync(device, host, size + 1, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemcpyHtoD(device + 1, host, size), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemcpyDtoHAsync(host, device + size - 1, 2, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemcpyDtoDAsync(larger, device, size + 1, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemcpyDtoDAsync(device, larger, size + 1, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemcpyHtoDAsync(0, host, 4, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemcpyHtoDAsync(device, NULL, 4, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemsetD8Async(device, 1, size + 1, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemsetD32Async(device, 1, size / 4 + 1, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemsetD32Async(device + 2, 1, 1, NULL), CUDA_ERROR_INVALID_VALUE);
    OK(cuMemcpyHtoDAsync(0, NULL, 0, NULL));
    OK(cuMemsetD8Async(0, 0, 0, NULL));
    OK(cuCtxSynchronize());
    EQUAL(read_word(device, NULL), 0);
}

CONTRACT(a_pageable_source_may_change_once_the_call_returns)
{
    enum { MOST = 1 << 20 };
    static uint32_t source[MOST], back[MOST];
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(MOST);
    for (size_t count = 1; count <= MOST; count *= 32) {
        host_fill(source, count, count);
        OK(launch_stall(stream, 20));
        OK(cuMemcpyHtoDAsync(device, source, count * 4, stream));
        memset(source, 0, count * 4);
        OK(cuMemcpyDtoHAsync(back, device, count * 4, stream)); /* finishes before it returns */
        PATTERN(back, count, count, 0);
    }
}

CONTRACT(a_pinned_source_is_read_in_stream_order)
{
    enum { WORDS = 50000 };
    CUstream first = new_stream(CU_STREAM_NON_BLOCKING), second = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent filled = new_event(CU_EVENT_DISABLE_TIMING);
    CUdeviceptr from = device_words(WORDS), to = device_words(WORDS);
    uint32_t *relay = pinned_words(WORDS), *back = pinned_words(WORDS);
    for (uint32_t round = 0; round < 2; round++) {
        CUstream uploader = round == 0 ? first : second;
        OK(launch_stall(first, 30));
        OK(launch_fill(first, from, WORDS, round));
        OK(cuMemcpyDtoHAsync(relay, from, WORDS * 4, first));
        OK(cuEventRecord(filled, first));
        OK(cuStreamWaitEvent(uploader, filled, 0));
        OK(cuMemcpyHtoDAsync(to, relay, WORDS * 4, uploader));
        OK(cuMemcpyDtoHAsync(back, to, WORDS * 4, uploader));
        OK(cuStreamSynchronize(uploader));
        PATTERN(back, WORDS, round, 0);
    }
}

CONTRACT(an_upload_that_was_waited_for_is_seen_by_every_stream)
{
    enum { WORDS = 1 << 20 };
    static uint32_t source[WORDS], back[WORDS];
    CUstream uploader = new_stream(CU_STREAM_NON_BLOCKING), reader = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(WORDS);
    for (uint32_t round = 0; round < 4; round++) {
        host_fill(source, WORDS, round);
        OK(cuMemcpyHtoDAsync(device, source, sizeof source, uploader));
        OK(cuStreamSynchronize(uploader));
        OK(cuStreamQuery(uploader));
        EQUAL(read_word(device + sizeof source - 4, reader), source[WORDS - 1]);
        OK(cuMemcpyDtoHAsync(back, device, sizeof back, reader));
        PATTERN(back, WORDS, round, 0);
    }
}

CONTRACT(host_to_host_copies_follow_the_stream)
{
    enum { WORDS = 2000 };
    uint32_t *pinned = pinned_words(WORDS), pageable[WORDS];
    CUdeviceptr device = device_words(WORDS);
    OK(launch_stall(NULL, 20));
    OK(launch_fill(NULL, device, WORDS, 6));
    OK(cuMemcpyDtoHAsync(pinned, device, sizeof pageable, NULL));
    MUST(cuMemcpyAsync((CUdeviceptr)pageable, (CUdeviceptr)pinned, sizeof pageable, NULL));
    PATTERN(pageable, WORDS, 6, 0);
}

CONTRACT(pitched_copies_leave_the_padding_alone)
{
    enum { ROWS = 9, PITCH = 100, WIDTH = 37, X = 5, Y = 2, HEIGHT = 6 };
    uint32_t source[ROWS * PITCH / 4];
    uint8_t back[ROWS * PITCH] = {0}, wanted[ROWS * PITCH] = {0};
    CUdeviceptr device = device_words(512 * HEIGHT);
    host_fill(source, OB_COUNT(source), 1);
    for (int y = 0; y < HEIGHT; y++)
        memcpy(wanted + y * PITCH + 1, (uint8_t *)source + (Y + y) * PITCH + X, WIDTH);
    CUDA_MEMCPY2D up = {.srcMemoryType = CU_MEMORYTYPE_HOST,
                        .srcHost = source,
                        .srcPitch = PITCH,
                        .srcXInBytes = X,
                        .srcY = Y,
                        .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                        .dstDevice = device,
                        .dstPitch = 512,
                        .WidthInBytes = WIDTH,
                        .Height = HEIGHT};
    CUDA_MEMCPY2D down = {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                          .srcDevice = device,
                          .srcPitch = 512,
                          .dstMemoryType = CU_MEMORYTYPE_HOST,
                          .dstHost = back,
                          .dstPitch = PITCH,
                          .dstXInBytes = 1,
                          .WidthInBytes = WIDTH,
                          .Height = HEIGHT};
    OK(cuMemcpy2DAsync(&up, NULL));
    OK(cuMemcpy2D(&down));
    SAME_BYTES(back, wanted, sizeof back);
}

static void set_rows(uint8_t *to, uint32_t value, size_t element, size_t width, size_t height)
{
    for (size_t i = 0; i < width * height; i++)
        memcpy(to + i / width * 512 + i % width * element, &value, element);
}

CONTRACT(memsets_write_exactly_their_range)
{
    enum { AREA = 4096 };
    static uint8_t wanted[12 * AREA], got[12 * AREA];
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    CUdeviceptr d = device_words(sizeof got / 4);
    OK(cuMemsetD8(d + 4, 0x44, 101));
    OK(cuMemsetD16(d + AREA + 4, 0x3344, 101));
    OK(cuMemsetD32(d + 2 * AREA + 4, 0x11223344, 101));
    OK(cuMemsetD8Async(d + 3 * AREA + 4, 0x44, 101, stream));
    OK(cuMemsetD16Async(d + 4 * AREA + 4, 0x3344, 101, stream));
    OK(cuMemsetD32Async(d + 5 * AREA + 4, 0x11223344, 101, stream));
    OK(cuMemsetD2D8(d + 6 * AREA + 4, 512, 0x44, 101, 3));
    OK(cuMemsetD2D16(d + 7 * AREA + 4, 512, 0x3344, 101, 3));
    OK(cuMemsetD2D32(d + 8 * AREA + 4, 512, 0x11223344, 101, 3));
    OK(cuMemsetD2D8Async(d + 9 * AREA + 4, 512, 0x44, 101, 3, stream));
    OK(cuMemsetD2D16Async(d + 10 * AREA + 4, 512, 0x3344, 101, 3, stream));
    OK(cuMemsetD2D32Async(d + 11 * AREA + 4, 512, 0x11223344, 101, 3, stream));
    OK(cuMemcpyDtoH(got, d, sizeof got));
    for (size_t area = 0; area < 12; area++) {
        note("memset %zu", area);
        set_rows(wanted + area * AREA + 4, 0x11223344, (size_t)1 << area % 3, 101, area < 6 ? 1 : 3);
        SAME_BYTES(got + area * AREA, wanted + area * AREA, AREA);
    }
}

CONTRACT(a_memset_of_pinned_memory_finishes_first)
{
    uint32_t *pinned = pinned_words(3);
    OK(launch_stall(NULL, 20));
    OK(cuMemsetD32((CUdeviceptr)(pinned + 1), 77, 1));
    SAME_BYTES(pinned, ((uint32_t[]){0, 77, 0}), 12);
}
