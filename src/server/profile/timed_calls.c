#include "server/profile/timed_calls.h"

#include "server/core/driver.h"
#include "server/profile/describe.h"
#include "server/profile/event_timing.h"
#include "server/profile/instrumented_graph.h"

static ob_driver_functions untimed;

static CUresult timed_cuGraphLaunch(CUgraphExec graph, CUstream stream)
{
    if (!ob_event_timing_is_wanted(stream))
        return untimed.cuGraphLaunch(graph, stream);
    if (ob_instrumented_graph_launch(graph, stream, untimed.cuGraphLaunch))
        return CUDA_SUCCESS;
    ob_work_record record = ob_describe_whole_graph();
    ob_timing *timing = ob_event_timing_begin(stream, &record, false);
    return ob_event_timing_end(timing, untimed.cuGraphLaunch(graph, stream));
}

/* Each row: the function, its parameters and their names, its stream, whether it is gated, and its record. */
// clang-format off
#define SHAPE unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared
#define SHAPE_NAMES gx, gy, gz, bx, by, bz, shared
#define COPY(from, to) ob_describe_copy(ob_describe_address(from), ob_describe_address(to), size)
#define PEER_COPY(size) ob_describe_copy(OB_WORK_DEVICE, OB_WORK_PEER, size)
#define MEMSETS(ROW, bits, type)                                                                                       \
    ROW(cuMemsetD##bits##Async, (CUdeviceptr to, type value, size_t count, CUstream s), (to, value, count, s),         \
        s, true, ob_describe_memset(to, value, count * sizeof value))                                                  \
    ROW(cuMemsetD2D##bits##Async, (CUdeviceptr to, size_t pitch, type value, size_t width, size_t height, CUstream s), \
        (to, pitch, value, width, height, s), s, true, ob_describe_memset(to, value, width * height * sizeof value))
#define TIMED_CALLS(ROW)                                                                                               \
    ROW(cuLaunchKernel, (CUfunction f, SHAPE, CUstream s, void **values, void **extra),                                \
        (f, SHAPE_NAMES, s, values, extra), s, true, ob_describe_kernel(f, SHAPE_NAMES))                               \
    ROW(cuLaunchCooperativeKernel, (CUfunction f, SHAPE, CUstream s, void **values), (f, SHAPE_NAMES, s, values),      \
        s, true, ob_describe_kernel(f, SHAPE_NAMES))                                                                   \
    ROW(cuLaunchKernelEx, (const CUlaunchConfig *c, CUfunction f, void **values, void **extra), (c, f, values, extra), \
        c->hStream, true, ob_describe_kernel(f, c->gridDimX, c->gridDimY, c->gridDimZ,                                 \
                                             c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes))             \
    ROW(cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream s), (to, from, size, s),               \
        s, true, COPY(from, to))                                                                                       \
    ROW(cuMemcpyDtoDAsync_v2, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream s), (to, from, size, s),        \
        s, true, COPY(from, to))                                                                                       \
    ROW(cuMemcpyHtoDAsync_v2, (CUdeviceptr to, const void *from, size_t size, CUstream s), (to, from, size, s),        \
        s, true, ob_describe_copy(OB_WORK_HOST, ob_describe_address(to), size))                                        \
    ROW(cuMemcpyDtoHAsync_v2, (void *to, CUdeviceptr from, size_t size, CUstream s), (to, from, size, s),              \
        s, true, ob_describe_copy(ob_describe_address(from), OB_WORK_HOST, size))                                      \
    ROW(cuMemcpy2DAsync_v2, (const CUDA_MEMCPY2D *box, CUstream s), (box, s), s, true, OB_DESCRIBE_BOX(box, 1))        \
    ROW(cuMemcpy3DAsync_v2, (const CUDA_MEMCPY3D *box, CUstream s), (box, s),                                          \
        s, true, OB_DESCRIBE_BOX(box, box->Depth))                                                                     \
    ROW(cuMemcpy3DPeerAsync, (const CUDA_MEMCPY3D_PEER *box, CUstream s), (box, s),                                    \
        s, true, PEER_COPY(box->WidthInBytes * box->Height * box->Depth))                                              \
    ROW(cuMemcpyPeerAsync, (CUdeviceptr to, CUcontext in, CUdeviceptr from, CUcontext of, size_t size, CUstream s),    \
        (to, in, from, of, size, s), s, true, PEER_COPY(size))                                                         \
    ROW(cuMemcpyPeer, (CUdeviceptr to, CUcontext in, CUdeviceptr from, CUcontext of, size_t size),                     \
        (to, in, from, of, size), NULL, false, PEER_COPY(size))                                                        \
    MEMSETS(ROW, 8, unsigned char) MEMSETS(ROW, 16, unsigned short) MEMSETS(ROW, 32, unsigned)
// clang-format on

#define DEFINE(function, parameters, names, stream, is_gated, description)                                             \
    static CUresult timed_##function parameters                                                                        \
    {                                                                                                                  \
        if (!ob_event_timing_is_wanted(stream))                                                                        \
            return untimed.function names;                                                                             \
        ob_work_record record = description;                                                                           \
        ob_timing *timing = ob_event_timing_begin(stream, &record, is_gated);                                          \
        return ob_event_timing_end(timing, untimed.function names);                                                    \
    }
TIMED_CALLS(DEFINE)

/* Other threads may be calling the driver meanwhile. */
void ob_timed_calls_install(void)
{
    untimed = ob_driver;
#define INSTALL(function, ...) __atomic_store_n(&ob_driver.function, timed_##function, __ATOMIC_RELEASE);
    TIMED_CALLS(INSTALL)
    INSTALL(cuGraphLaunch, )
}
