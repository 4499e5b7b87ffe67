#include "server/profile/timed_calls.h"

#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/profile/event_timing.h"
#include "server/profile/records.h"

static ob_driver_functions untimed;

static uint32_t attribute(CUfunction function, CUfunction_attribute which)
{
    int value = 0;
    ob_driver.cuFuncGetAttribute(&value, which, function);
    return (uint32_t)value;
}

static ob_work_record kernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                             unsigned block_y, unsigned block_z, unsigned shared_bytes)
{
    if (ob_handles_knows(OB_HANDLE_CUkernel, function))
        ob_driver.cuKernelGetFunction(&function, (CUkernel)function);
    const char *name = NULL;
    ob_driver.cuFuncGetName(&name, function);
    return (ob_work_record){.kind = OB_WORK_KERNEL,
                            .name = ob_work_records_name(name),
                            .grid = {grid_x, grid_y, grid_z},
                            .block = {block_x, block_y, block_z},
                            .static_shared = attribute(function, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES),
                            .dynamic_shared = shared_bytes,
                            .local_bytes = attribute(function, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES),
                            .registers = attribute(function, CU_FUNC_ATTRIBUTE_NUM_REGS)};
}

static ob_work_record whole_graph(void)
{
    return (ob_work_record){
        .kind = OB_WORK_KERNEL, .name = ob_work_records_name("CUDA graph"), .grid = {1, 1, 1}, .block = {1, 1, 1}};
}

static ob_work_memory memory_at(CUdeviceptr address)
{
    unsigned type = CU_MEMORYTYPE_DEVICE;
    ob_driver.cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address);
    return type == CU_MEMORYTYPE_HOST ? OB_WORK_HOST : OB_WORK_DEVICE;
}

static ob_work_memory memory_of(CUmemorytype type, CUdeviceptr address)
{
    return type == CU_MEMORYTYPE_HOST ? OB_WORK_HOST : type == CU_MEMORYTYPE_ARRAY ? OB_WORK_ARRAY : memory_at(address);
}

static ob_work_record copy(ob_work_memory from, ob_work_memory to, size_t bytes)
{
    return (ob_work_record){.kind = OB_WORK_COPY, .from = from, .to = to, .bytes = bytes};
}

#define BOX_COPY(box, depth)                                                                                           \
    copy(memory_of((box)->srcMemoryType, (box)->srcDevice), memory_of((box)->dstMemoryType, (box)->dstDevice),         \
         (box)->WidthInBytes *(box)->Height *(depth))

static ob_work_record fill(CUdeviceptr address, unsigned value, size_t bytes)
{
    return (ob_work_record){.kind = OB_WORK_MEMSET, .to = memory_at(address), .value = value, .bytes = bytes};
}

/* Each row: the function, its parameters and their names, its stream, whether it is gated, and its record. */
// clang-format off
#define SHAPE unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared
#define SHAPE_NAMES gx, gy, gz, bx, by, bz, shared
#define MEMSETS(ROW, bits, type)                                                                                       \
    ROW(cuMemsetD##bits##Async, (CUdeviceptr to, type value, size_t count, CUstream s), (to, value, count, s),         \
        s, true, fill(to, value, count * sizeof value))                                                                \
    ROW(cuMemsetD2D##bits##Async, (CUdeviceptr to, size_t pitch, type value, size_t width, size_t height, CUstream s), \
        (to, pitch, value, width, height, s), s, true, fill(to, value, width * height * sizeof value))
#define TIMED_CALLS(ROW)                                                                                               \
    ROW(cuLaunchKernel, (CUfunction f, SHAPE, CUstream s, void **values, void **extra),                                \
        (f, SHAPE_NAMES, s, values, extra), s, true, kernel(f, SHAPE_NAMES))                                           \
    ROW(cuLaunchCooperativeKernel, (CUfunction f, SHAPE, CUstream s, void **values), (f, SHAPE_NAMES, s, values),      \
        s, true, kernel(f, SHAPE_NAMES))                                                                               \
    ROW(cuLaunchKernelEx, (const CUlaunchConfig *c, CUfunction f, void **values, void **extra), (c, f, values, extra), \
        c->hStream, true,                                                                                              \
        kernel(f, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes)) \
    ROW(cuGraphLaunch, (CUgraphExec graph, CUstream s), (graph, s), s, false, whole_graph())                           \
    ROW(cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream s), (to, from, size, s),               \
        s, true, copy(memory_at(from), memory_at(to), size))                                                           \
    ROW(cuMemcpyDtoDAsync_v2, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream s), (to, from, size, s),        \
        s, true, copy(memory_at(from), memory_at(to), size))                                                           \
    ROW(cuMemcpyHtoDAsync_v2, (CUdeviceptr to, const void *from, size_t size, CUstream s), (to, from, size, s),        \
        s, true, copy(OB_WORK_HOST, memory_at(to), size))                                                              \
    ROW(cuMemcpyDtoHAsync_v2, (void *to, CUdeviceptr from, size_t size, CUstream s), (to, from, size, s),              \
        s, true, copy(memory_at(from), OB_WORK_HOST, size))                                                            \
    ROW(cuMemcpy2DAsync_v2, (const CUDA_MEMCPY2D *box, CUstream s), (box, s), s, true, BOX_COPY(box, 1))               \
    ROW(cuMemcpy3DAsync_v2, (const CUDA_MEMCPY3D *box, CUstream s), (box, s), s, true, BOX_COPY(box, box->Depth))      \
    ROW(cuMemcpy3DPeerAsync, (const CUDA_MEMCPY3D_PEER *box, CUstream s), (box, s), s, true,                           \
        copy(OB_WORK_DEVICE, OB_WORK_PEER, box->WidthInBytes * box->Height * box->Depth))                              \
    ROW(cuMemcpyPeerAsync, (CUdeviceptr to, CUcontext in, CUdeviceptr from, CUcontext of, size_t size, CUstream s),    \
        (to, in, from, of, size, s), s, true, copy(OB_WORK_DEVICE, OB_WORK_PEER, size))                                \
    ROW(cuMemcpyPeer, (CUdeviceptr to, CUcontext in, CUdeviceptr from, CUcontext of, size_t size),                     \
        (to, in, from, of, size), NULL, false, copy(OB_WORK_DEVICE, OB_WORK_PEER, size))                               \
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
}
