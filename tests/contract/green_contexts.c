/* Green contexts, and events that stand for a whole context. */
#include "contract.h"

typedef struct green {
    CUgreenCtx handle;
    CUcontext context;
    CUstream stream;
    unsigned multiprocessors;
} green;

static green new_green(void)
{
    CUdevResource whole, part, rest;
    CUdevResourceDesc description;
    unsigned groups = 1;
    green made;
    MUST(cuDeviceGetDevResource(0, &whole, CU_DEV_RESOURCE_TYPE_SM));
    MUST(cuDevSmResourceSplitByCount(&part, &groups, &whole, &rest, 0, 16));
    EQUAL(groups, 1);
    EQUAL(part.sm.smCount + rest.sm.smCount, whole.sm.smCount);
    MUST(cuDevResourceGenerateDesc(&description, &part, 1));
    MUST(cuGreenCtxCreate(&made.handle, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    MUST(cuCtxFromGreenCtx(&made.context, made.handle));
    MUST(cuGreenCtxStreamCreate(&made.stream, made.handle, CU_STREAM_NON_BLOCKING, 0));
    made.multiprocessors = part.sm.smCount;
    return made;
}

CONTRACT(a_green_context_has_its_share_and_its_streams)
{
    green g = new_green();
    CUdevResource share = {0};
    OK(cuGreenCtxGetDevResource(g.handle, &share, CU_DEV_RESOURCE_TYPE_SM));
    EQUAL(share.sm.smCount, g.multiprocessors);
    OK(cuCtxGetDevResource(g.context, &share, CU_DEV_RESOURCE_TYPE_SM));
    EQUAL(share.sm.smCount, g.multiprocessors);

    CUgreenCtx found = NULL;
    CUcontext context = NULL;
    OK(cuStreamGetCtx_v2(g.stream, &context, &found));
    EQUAL(context, primary);
    EQUAL(found, g.handle);
    OK(cuStreamGetGreenCtx(new_stream(CU_STREAM_DEFAULT), &found));
    EQUAL(found, NULL);
    OK(cuCtxSetCurrent(g.context));
    OK(cuStreamGetGreenCtx(NULL, &found));
    EQUAL(found, g.handle);
    OK(cuCtxSetCurrent(primary));
    OK(cuStreamDestroy(g.stream));
    OK(cuGreenCtxDestroy(g.handle));
}

CONTRACT(what_is_made_in_a_green_context_outlives_it)
{
    green g = new_green();
    OK(cuCtxSetCurrent(g.context));
    CUdeviceptr state = device_words(1);
    uint32_t *host = pinned_words(1);
    CUevent event = new_event(0);
    OK(cuCtxSynchronize());
    OK(launch_fold(g.stream, state, 5));
    OK(cuEventRecord(event, g.stream));
    OK(cuEventSynchronize(event));
    OK(cuCtxSetCurrent(primary));
    OK(cuStreamDestroy(g.stream));
    OK(cuGreenCtxDestroy(g.handle));

    OK(launch_fold(NULL, state, 2));
    OK(cuMemcpyDtoHAsync(host, state, sizeof *host, NULL));
    OK(cuStreamSynchronize(NULL));
    EQUAL(*host, 5 * 31 + 2);
    OK(cuMemFree(state));
    OK(cuMemFreeHost(host));
}

CONTRACT(synchronizing_the_primary_context_waits_for_its_green_ones)
{
    green g = new_green();
    CUdeviceptr state = device_words(1);
    uint32_t *host = pinned_words(1);
    *host = 0;
    OK(cuCtxSynchronize());
    OK(launch_fold(g.stream, state, 7));
    OK(launch_stall(g.stream, 50));
    OK(cuMemcpyDtoHAsync(host, state, sizeof *host, g.stream));
    OK(cuCtxSynchronize());
    EQUAL(*host, 7);
    OK(cuStreamDestroy(g.stream));
    OK(cuGreenCtxDestroy(g.handle));
}

CONTRACT(an_event_recorded_for_a_context_covers_its_streams)
{
    green g = new_green();
    CUevent of_green = new_event(0), of_primary = new_event(0);
    close_gate(g.stream);
    OK(cuGreenCtxRecordEvent(g.handle, of_green));
    OK(cuCtxRecordEvent(primary, of_primary));
    RETURNS(cuEventQuery(of_green), CUDA_ERROR_NOT_READY);
    RETURNS(cuEventQuery(of_primary), CUDA_ERROR_NOT_READY);
    open_gate();
    OK(cuEventSynchronize(of_green));
    OK(cuEventSynchronize(of_primary));
}

CONTRACT(a_context_that_waits_holds_back_its_idle_streams)
{
    green g = new_green();
    CUstream gated = new_stream(CU_STREAM_NON_BLOCKING), idle = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent opened = new_event(0), in_green = new_event(0), in_idle = new_event(0);
    OK(cuCtxSynchronize());
    close_gate(gated);
    OK(cuEventRecord(opened, gated));
    OK(cuGreenCtxWaitEvent(g.handle, opened));
    OK(cuEventRecord(in_green, g.stream));
    RETURNS(cuEventQuery(in_green), CUDA_ERROR_NOT_READY);
    OK(cuCtxWaitEvent(primary, opened));
    OK(cuEventRecord(in_idle, idle));
    RETURNS(cuEventQuery(in_idle), CUDA_ERROR_NOT_READY);
    open_gate();
    OK(cuEventSynchronize(in_green));
    OK(cuEventSynchronize(in_idle));
}

CONTRACT_OF_OUTBOARD(an_altered_resource_never_reaches_the_driver)
{
    CUdevResource whole;
    CUdevResourceDesc description;
    MUST(cuDeviceGetDevResource(0, &whole, CU_DEV_RESOURCE_TYPE_SM));
    whole._internal_padding[20] ^= 1;
    RETURNS(cuDevResourceGenerateDesc(&description, &whole, 1), CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION);
}

CONTRACT_OF_OUTBOARD(a_reset_ends_the_green_contexts_of_a_device)
{
    green g = new_green();
    OK(launch_stall(g.stream, 1));
    OK(cuEventRecord(new_event(0), g.stream));
    OK(cuDevicePrimaryCtxReset(0));
    RETURNS(cuCtxSetCurrent(g.context), CUDA_ERROR_CONTEXT_IS_DESTROYED);
    RETURNS(cuGreenCtxDestroy(g.handle), CUDA_ERROR_CONTEXT_IS_DESTROYED);
    set_up();
    g = new_green();
    OK(launch_stall(g.stream, 1));
    OK(cuGreenCtxDestroy(g.handle));
    RETURNS(cuStreamQuery(g.stream), CUDA_ERROR_INVALID_HANDLE);
}

SUBJECT(describe_green_contexts)
{
    CUdevResource whole, parts[200];
    MUST(cuDeviceGetDevResource(0, &whole, CU_DEV_RESOURCE_TYPE_SM));
    for (unsigned least = 0; least <= 200; least += 20) {
        unsigned possible = 0, made = OB_COUNT(parts);
        CUresult asked = cuDevSmResourceSplitByCount(NULL, &possible, &whole, NULL, 0, least);
        CUresult split = cuDevSmResourceSplitByCount(parts, &made, &whole, NULL, 0, least);
        printf("at least %u: %d %d", least, asked, split);
        if (split == CUDA_SUCCESS)
            printf(", %u possible, %u made of %u", possible, made, made > 0 ? parts[0].sm.smCount : 0);
        putchar('\n');
    }
    green g = new_green();
    CUstream stream;
    unsigned long long id;
    printf("a blocking stream: %d\n", cuGreenCtxStreamCreate(&stream, g.handle, CU_STREAM_DEFAULT, 0));
    printf("its id: %d\n", cuGreenCtxGetId(g.handle, &id));
    printf("the id of none: %d\n", cuGreenCtxGetId(NULL, &id));
}
