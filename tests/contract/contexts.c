/* Devices, contexts and each thread's stack of them. */
#include "contract.h"

static CUcontext current(void)
{
    CUcontext context = (CUcontext)1;
    OK(cuCtxGetCurrent(&context));
    return context;
}

static int primary_is_active(void)
{
    unsigned flags;
    int active = -1;
    OK(cuDevicePrimaryCtxGetState(0, &flags, &active));
    return active;
}

CONTRACT(devices_describe_themselves)
{
    int count = 0, value = 0;
    CUdevice device = -1;
    OK(cuDeviceGetCount(&count));
    WITHIN(count, 1, 64);
    RETURNS(cuDeviceGet(&device, count), CUDA_ERROR_INVALID_DEVICE);
    RETURNS(cuDeviceGet(&device, -1), CUDA_ERROR_INVALID_DEVICE);
    RETURNS(cuDeviceGetCount(NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_WARP_SIZE, count), CUDA_ERROR_INVALID_DEVICE);
    RETURNS(cuDeviceGetAttribute(&value, (CUdevice_attribute)9999, 0), CUDA_ERROR_INVALID_VALUE);
    OK(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_WARP_SIZE, 0));
    EQUAL(value, 32);

    char name[256] = "", bus[32] = "", cut[] = "xxxxxxx";
    OK(cuDeviceGetName(name, sizeof name, 0));
    WITHIN(strlen(name), 5, 255);
    OK(cuDeviceGetName(cut, 4, 0));
    SAME_BYTES(cut, name, 3);
    SAME_TEXT(cut + 4, "xxx");
    OK(cuDeviceGetPCIBusId(bus, sizeof bus, 0));
    OK(cuDeviceGetByPCIBusId(&device, bus));
    EQUAL(device, 0);

    size_t total = 0, available = 0, reported = 0;
    OK(cuDeviceTotalMem(&total, 0));
    OK(cuMemGetInfo(&available, &reported));
    EQUAL(reported, total);
    WITHIN(available, 1, total);
    for (int attribute = 1; attribute < CU_DEVICE_ATTRIBUTE_MAX; attribute++) {
        note("attribute %d", attribute);
        OK(cuDeviceGetAttribute(&value, attribute, 0));
    }
}

/* For comparing what a program sees directly and through Outboard. */
SUBJECT(describe_devices)
{
    int count = 0;
    OK(cuDeviceGetCount(&count));
    for (CUdevice device = 0; device < count; device++) {
        char name[256] = "", bus[32] = "";
        uint64_t uuid[2] = {0};
        size_t total = 0;
        OK(cuDeviceGetName(name, sizeof name, device));
        OK(cuDeviceGetPCIBusId(bus, sizeof bus, device));
        OK(cuDeviceGetUuid((CUuuid *)uuid, device));
        OK(cuDeviceTotalMem(&total, device));
        printf("device %s, %s, %016lx%016lx, %zu bytes\n", name, bus, uuid[0], uuid[1], total);
        for (int attribute = 1, value = 0; attribute < CU_DEVICE_ATTRIBUTE_MAX; attribute++) {
            CUresult result = cuDeviceGetAttribute(&value, attribute, device);
            printf("attribute %d: %d (%d)\n", attribute, value, result);
        }
    }
    for (int limit = 0; limit < CU_LIMIT_MAX; limit++) {
        size_t value = 0;
        CUresult result = cuCtxGetLimit(&value, limit);
        printf("limit %d: %zu (%d)\n", limit, value, result);
    }
    for (int attribute = 0, value = 0; attribute < CU_FUNC_ATTRIBUTE_MAX; attribute++) {
        CUresult result = cuFuncGetAttribute(&value, attribute, function_named("count"));
        printf("function attribute %d: %d (%d)\n", attribute, value, result);
    }
}

CONTRACT_BEFORE_INIT(the_primary_context_is_counted)
{
    CUcontext first, second;
    CUdeviceptr address;
    MUST(cuInit(0));
    EQUAL(primary_is_active(), 0);
    OK(cuDevicePrimaryCtxSetFlags(0, CU_CTX_SCHED_BLOCKING_SYNC));
    MUST(cuDevicePrimaryCtxRetain(&first, 0));
    MUST(cuDevicePrimaryCtxRetain(&second, 0));
    EQUAL(second, first);
    EQUAL(current(), NULL);
    EQUAL(primary_is_active(), 1);
    OK(cuCtxSetCurrent(first));
    unsigned flags = 0;
    OK(cuCtxGetFlags(&flags));
    EQUAL(flags & CU_CTX_SCHED_MASK, CU_CTX_SCHED_BLOCKING_SYNC);
    OK(cuDevicePrimaryCtxRelease(0));
    OK(cuMemAlloc(&address, 4));
    OK(cuDevicePrimaryCtxRelease(0));
    EQUAL(primary_is_active(), 0);
    EQUAL(current(), first);
    RETURNS(cuMemAlloc(&address, 4), CUDA_ERROR_CONTEXT_IS_DESTROYED);
    RETURNS(cuDevicePrimaryCtxRelease(0), CUDA_ERROR_INVALID_CONTEXT);
    OK(cuDevicePrimaryCtxRetain(&second, 0));
    EQUAL(second, first);
    OK(cuMemAlloc(&address, 4));
}

CONTRACT(a_reset_frees_everything_and_starts_afresh)
{
    CUdeviceptr old = device_words(16);
    unsigned type;
    OK(launch_stall(new_stream(CU_STREAM_NON_BLOCKING), 20));
    OK(cuDevicePrimaryCtxReset(0));
    EQUAL(primary_is_active(), 0);
    RETURNS(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, old), CUDA_ERROR_INVALID_VALUE);
    set_up();
    CUdeviceptr state = device_words(1);
    OK(launch_fold(NULL, state, 5));
    EQUAL(read_word(state, NULL), 5);
}

static void expect_no_context(void *unused)
{
    (void)unused;
    CUdevice device;
    EQUAL(current(), NULL);
    RETURNS(cuCtxGetDevice(&device), CUDA_ERROR_INVALID_CONTEXT);
    RETURNS(cuCtxPopCurrent(NULL), CUDA_ERROR_INVALID_CONTEXT);
}

CONTRACT(each_thread_has_a_stack_of_contexts)
{
    CUcontext created, popped = NULL;
    unsigned long long ids[2] = {0};
    MUST(cuCtxCreate(&created, NULL, 0, 0));
    EQUAL(current(), created);
    OK(cuCtxGetId(primary, &ids[0]));
    OK(cuCtxGetId(NULL, &ids[1]));
    HOLDS(ids[0] != ids[1]);
    on_another_thread(expect_no_context, NULL);

    OK(cuCtxPushCurrent(primary));
    OK(cuCtxSetCurrent(created)); /* replaces the top */
    OK(cuCtxPopCurrent(&popped));
    EQUAL(popped, created);
    EQUAL(current(), created);
    OK(cuCtxSetCurrent(NULL)); /* pops */
    EQUAL(current(), primary);
    OK(cuCtxPushCurrent(created));
    OK(cuCtxDestroy(created));
    EQUAL(current(), primary);
    OK(cuCtxPopCurrent(NULL));
    expect_no_context(NULL);
}

static void destroy_context(void *context)
{
    OK(cuCtxDestroy(context));
}

CONTRACT(contexts_keep_their_own_objects)
{
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    CUdeviceptr state = device_words(1), address;
    CUcontext created, owner = NULL;
    MUST(cuCtxCreate(&created, NULL, 0, 0));
    CUevent event = new_event(CU_EVENT_DEFAULT);
    OK(cuStreamGetCtx(stream, &owner));
    EQUAL(owner, primary);
    OK(cuStreamGetCtx(NULL, &owner));
    EQUAL(owner, created);
    RETURNS(cuEventRecord(event, stream), CUDA_ERROR_INVALID_HANDLE);
    RETURNS(launch_fold(NULL, state, 1), CUDA_ERROR_INVALID_HANDLE);
    OK(cuEventRecord(event, NULL));
    OK(cuStreamWaitEvent(stream, event, 0));
    OK(cuStreamSynchronize(stream));

    on_another_thread(destroy_context, created);
    RETURNS(cuMemAlloc(&address, 4), CUDA_ERROR_CONTEXT_IS_DESTROYED);
    OK(cuCtxSetCurrent(primary));
    OK(launch_fold(stream, state, 9));
    EQUAL(read_word(state, stream), 9);
}

CONTRACT(limits_read_back)
{
    size_t value = 0;
    unsigned version = 0;
    OK(cuCtxGetLimit(&value, CU_LIMIT_STACK_SIZE));
    EQUAL(value, 1024);
    OK(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 2001));
    OK(cuCtxGetLimit(&value, CU_LIMIT_STACK_SIZE));
    WITHIN(value, 2001, 2048);
    OK(cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, 16 << 20));
    OK(cuCtxGetLimit(&value, CU_LIMIT_MALLOC_HEAP_SIZE));
    EQUAL(value, 16 << 20);
    RETURNS(cuCtxGetLimit(&value, (CUlimit)99), CUDA_ERROR_INVALID_VALUE);
    OK(cuCtxGetApiVersion(primary, &version));
    EQUAL(version, 3020);
}
