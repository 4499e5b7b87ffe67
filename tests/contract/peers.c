/* Several devices in one process. These need at least two, so test_several_devices.py runs them. */
#include "allocations.h"

enum { WORDS = 4096, BYTES = WORDS * 4, MOST_DEVICES = 4 };

static struct {
    CUcontext context;
    CUstream stream;
    CUevent event;
    CUdeviceptr words;
} devices[MOST_DEVICES];

static int set_up_devices(void)
{
    int count = 0;
    MUST(cuDeviceGetCount(&count));
    count = count < MOST_DEVICES ? count : MOST_DEVICES;
    for (int i = count - 1; i >= 0; i--) {
        MUST(cuDevicePrimaryCtxRetain(&devices[i].context, i));
        MUST(cuCtxSetCurrent(devices[i].context));
        devices[i].stream = new_stream(CU_STREAM_NON_BLOCKING);
        devices[i].event = new_event(CU_EVENT_DISABLE_TIMING);
        devices[i].words = device_words(WORDS);
    }
    if (!WITHIN(count, 2, MOST_DEVICES))
        exit(EXIT_FAILURE);
    return count;
}

SUBJECT(steps_round_a_ring_of_devices)
{
    int count = set_up_devices();
    uint32_t steps = steps_to_take();
    OK(launch_fill(devices[0].stream, devices[0].words, WORDS, 1));
    for (uint32_t step = 0; step < steps; step++) {
        OK(launch_add(devices[0].stream, devices[0].words, devices[0].words, WORDS, 1));
        for (int from = 0; from < count; from++) {
            int to = (from + 1) % count;
            OK(cuEventRecord(devices[from].event, devices[from].stream));
            OK(cuStreamWaitEvent(devices[to].stream, devices[from].event, 0));
            OK(cuMemcpyPeerAsync(devices[to].words, devices[to].context, devices[from].words, devices[from].context,
                                 BYTES, devices[to].stream));
        }
    }
    for (int i = 0; i < count; i++)
        expect_filled(devices[i].words, WORDS, 1, steps, devices[i].stream);
}

SUBJECT(peers_reach_each_other)
{
    int last = set_up_devices() - 1, can = -1, value = -1;
    CUcontext peer = devices[last].context;
    CUdeviceptr near = devices[0].words, far = devices[last].words, pooled;
    OK(cuPointerGetAttribute(&value, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, far));
    EQUAL(value, last);
    OK(launch_stall(NULL, 20));
    OK(launch_fill(NULL, near, WORDS, 2));
    OK(cuMemcpyPeer(far, peer, near, primary, BYTES));
    RETURNS(cuMemcpyPeerAsync(far, peer, near, primary, (size_t)1 << 30, NULL), CUDA_ERROR_INVALID_VALUE);
    MUST(cuCtxPushCurrent(peer));
    expect_filled(far, WORDS, 2, 0, NULL);
    MUST(cuCtxPopCurrent(NULL));
    MUST(cuMemAllocAsync(&pooled, BYTES, devices[last].stream));
    OK(cuPointerGetAttribute(&value, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pooled));
    EQUAL(value, last);

    OK(cuDeviceCanAccessPeer(&can, 0, 0));
    EQUAL(can, 0);
    RETURNS(cuDeviceCanAccessPeer(&can, 0, 99), CUDA_ERROR_INVALID_DEVICE);
    OK(cuDeviceCanAccessPeer(&can, 0, last));
    OK(cuDeviceGetP2PAttribute(&value, CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED, 0, last));
    EQUAL(value, can);
    RETURNS(cuCtxEnablePeerAccess(peer, 0), can ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    if (!can)
        return;
    RETURNS(cuCtxEnablePeerAccess(peer, 0), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    OK(launch_add(NULL, near, far, WORDS, 3));
    expect_filled(near, WORDS, 2, 3, NULL);
    OK(cuCtxDisablePeerAccess(peer));
    RETURNS(cuCtxDisablePeerAccess(peer), CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
}

SUBJECT(peers_are_given_access_to_a_pool)
{
    int last = set_up_devices() - 1, can = 0;
    CUmemoryPool pool;
    CUmemAccess_flags flags;
    CUmemAccessDesc access = {on_device(0), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr blocks[2];
    MUST(cuDeviceGetDefaultMemPool(&pool, last));
    MUST(cuMemAllocFromPoolAsync(&blocks[0], BYTES, pool, NULL));
    HOLDS(OK(cuMemPoolGetAccess(&flags, pool, &access.location)) && flags == CU_MEM_ACCESS_FLAGS_PROT_NONE);
    if (!OK(cuDeviceCanAccessPeer(&can, 0, last)) || !can)
        return;
    OK(cuMemPoolSetAccess(pool, &access, 1));
    HOLDS(OK(cuMemPoolGetAccess(&flags, pool, &access.location)) && flags == access.flags);
    MUST(cuMemAllocFromPoolAsync(&blocks[1], (size_t)512 << 20, pool, NULL));
    CUdeviceptr far_end = blocks[1] + ((size_t)512 << 20) - BYTES;
    OK(launch_fill(NULL, blocks[0], WORDS, 4));
    OK(launch_add(NULL, far_end, blocks[0], WORDS, 1));
    expect_filled(far_end, WORDS, 4, 1, NULL);
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_NONE;
    OK(cuMemPoolSetAccess(pool, &access, 1));
    HOLDS(OK(cuMemPoolGetAccess(&flags, pool, &access.location)) && flags == access.flags);
    OK(cuMemFreeAsync(blocks[1], NULL));
    OK(cuCtxSynchronize());
}

/* The result of cuInit, then the UUID of each device. */
SUBJECT_BEFORE_INIT(list_devices)
{
    int count = 0;
    CUresult result = cuInit(0);
    printf("%d\n", result);
    if (result == CUDA_SUCCESS)
        OK(cuDeviceGetCount(&count));
    for (int i = 0; i < count; i++) {
        CUuuid uuid;
        OK(cuDeviceGetUuid(&uuid, i));
        for (size_t at = 0; at < sizeof uuid.bytes; at++)
            printf("%02x", (uint8_t)uuid.bytes[at]);
        puts("");
    }
}
