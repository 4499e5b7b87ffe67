/* Stream capture, and replay of what was captured. */
#include "contract.h"

static CUstreamCaptureStatus status_of(CUstream stream)
{
    CUstreamCaptureStatus status = (CUstreamCaptureStatus)-1;
    OK(cuStreamIsCapturing(stream, &status));
    return status;
}

static CUgraphExec finish(CUstream stream, size_t wanted_nodes)
{
    CUgraph graph;
    CUgraphExec exec;
    size_t nodes = 0;
    MUST(cuStreamEndCapture(stream, &graph));
    OK(cuGraphGetNodes(graph, NULL, &nodes));
    EQUAL(nodes, wanted_nodes);
    MUST(cuGraphInstantiate(&exec, graph, 0));
    OK(cuGraphDestroy(graph));
    return exec;
}

CONTRACT(captured_work_runs_only_at_replay)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(3);
    OK(launch_fold(stream, state, 1));
    EQUAL(status_of(stream), CU_STREAM_CAPTURE_STATUS_NONE);
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    EQUAL(status_of(stream), CU_STREAM_CAPTURE_STATUS_ACTIVE);
    EQUAL(status_of(NULL), CU_STREAM_CAPTURE_STATUS_NONE);
    OK(launch_fold(stream, state, 2));
    OK(cuMemcpyDtoDAsync(state + 4, state, 4, stream));
    OK(cuMemsetD32Async(state + 8, 9, 1, stream));

    CUstreamCaptureStatus status;
    cuuint64_t id = 0;
    size_t dependencies = 0;
    const CUgraphNode *tails;
    OK(cuStreamGetCaptureInfo(stream, &status, &id, NULL, &tails, NULL, &dependencies));
    HOLDS(id != 0);
    EQUAL(dependencies, 1);

    CUgraphExec exec = finish(stream, 3);
    EQUAL(status_of(stream), CU_STREAM_CAPTURE_STATUS_NONE);
    EQUAL(read_word(state, stream), 1);
    OK(launch_stall(stream, 20));
    OK(cuGraphLaunch(exec, stream));
    OK(cuGraphLaunch(exec, stream));
    OK(cuGraphExecDestroy(exec)); /* does not wait, and the work still runs */
    EQUAL(read_word(state + 4, stream), 33 * 31 + 2);
    EQUAL(read_word(state + 8, stream), 9);
}

CONTRACT(an_event_draws_another_stream_into_a_capture)
{
    CUstream origin = new_stream(CU_STREAM_NON_BLOCKING), side = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event = new_event(CU_EVENT_DISABLE_TIMING);
    CUdeviceptr state = device_words(1);
    CUgraph graph;
    for (int joined = 0; joined < 2; joined++) {
        MUST(cuStreamBeginCapture(origin, CU_STREAM_CAPTURE_MODE_GLOBAL));
        OK(launch_fold(origin, state, 1));
        OK(cuEventRecord(event, origin));
        OK(cuStreamWaitEvent(side, event, 0));
        EQUAL(status_of(side), CU_STREAM_CAPTURE_STATUS_ACTIVE);
        OK(launch_fold(side, state, 2));
        if (!joined)
            RETURNS(cuStreamEndCapture(origin, &graph), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    }
    OK(cuEventRecord(event, side));
    OK(cuStreamWaitEvent(origin, event, 0));
    OK(launch_fold(origin, state, 3));
    CUgraphExec exec = finish(origin, 3);
    EQUAL(status_of(side), CU_STREAM_CAPTURE_STATUS_NONE);
    OK(cuGraphLaunch(exec, side));
    EQUAL(read_word(state, side), 33 * 31 + 3);
}

static void increment(void *word)
{
    ++*(uint32_t *)word;
}

CONTRACT(a_replay_sees_current_host_data)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(1);
    uint32_t *host = pinned_words(2);
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuLaunchHostFunc(stream, increment, host));
    OK(cuMemcpyHtoDAsync(device, host, 4, stream));
    OK(launch_add(stream, device, device, 1, 10));
    OK(cuMemcpyDtoHAsync(host + 1, device, 4, stream));
    CUgraphExec exec = finish(stream, 4);
    for (uint32_t round = 1; round <= 3; round++) {
        host[0] = 100 * round;
        OK(cuGraphLaunch(exec, stream));
        OK(cuStreamSynchronize(stream));
        EQUAL(host[1], 100 * round + 11);
    }
}

CONTRACT(forbidden_calls_invalidate_a_capture)
{
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    CUevent event = new_event(CU_EVENT_DISABLE_TIMING);
    CUdeviceptr state = device_words(1), address;
    CUstreamCaptureStatus status;
    CUgraph graph;
    RETURNS(cuStreamBeginCapture(NULL, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    RETURNS(cuStreamEndCapture(stream, &graph), CUDA_ERROR_ILLEGAL_STATE);
    for (int call = 0; call < 6; call++) {
        note("call %d", call);
        MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
        OK(launch_fold(stream, state, 1));
        OK(cuEventRecord(event, stream));
        RETURNS(cuStreamIsCapturing(NULL, &status), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        EQUAL(status_of(stream), CU_STREAM_CAPTURE_STATUS_ACTIVE);
        if (call == 0)
            RETURNS(cuStreamSynchronize(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        else if (call == 1)
            RETURNS(cuStreamQuery(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        else if (call == 2)
            RETURNS(cuCtxSynchronize(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        else if (call == 3)
            RETURNS(cuMemAlloc(&address, 4), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        else if (call == 4)
            RETURNS(cuEventQuery(event), CUDA_ERROR_CAPTURED_EVENT);
        else
            RETURNS(launch_fold(NULL, state, 1), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        EQUAL(status_of(stream), CU_STREAM_CAPTURE_STATUS_INVALIDATED);
        RETURNS(launch_fold(stream, state, 1), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        RETURNS(cuStreamEndCapture(stream, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        EQUAL(graph, NULL);
    }
    OK(launch_fold(stream, state, 4));
    EQUAL(read_word(state, stream), 4);
}

static void allocate_in_mode(void *mode_pointer)
{
    CUstreamCaptureMode mode = *(CUstreamCaptureMode *)mode_pointer;
    CUdeviceptr address;
    OK(cuCtxSetCurrent(primary));
    OK(cuThreadExchangeStreamCaptureMode(&mode));
    EQUAL(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
    OK(cuMemAlloc(&address, 4));
    OK(cuThreadExchangeStreamCaptureMode(&mode));
}

CONTRACT(the_capture_mode_belongs_to_each_thread)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1);
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(launch_fold(stream, state, 1));
    allocate_in_mode(&(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_RELAXED});
    on_another_thread(allocate_in_mode, &(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_THREAD_LOCAL});
    OK(cuGraphLaunch(finish(stream, 1), stream));

    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    OK(launch_fold(stream, state, 2));
    on_another_thread(allocate_in_mode, &(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_GLOBAL});
    OK(cuGraphLaunch(finish(stream, 1), stream));
    EQUAL(read_word(state, stream), 33);
}
