/* Memsets. */
#include "allocation.h"
#include "stream.h"

static CUresult run_fill(const td_work *work, CUstream stream)
{
    (void)stream;
    const CUDA_MEMSET_NODE_PARAMS *fill = &work->fill;
    TD_TRY(td_allocation_fault_if_gone(fill->dst));
    size_t row_size = fill->width * fill->elementSize;
    for (size_t y = 0; y < fill->height; y++) {
        char *row = (char *)(fill->dst + y * fill->pitch);
        memcpy(row, &fill->value, fill->elementSize);
        for (size_t done = fill->elementSize; done < row_size; done *= 2)
            memcpy(row + done, row, ob_min(done, row_size - done));
    }
    return CUDA_SUCCESS;
}

static CUresult submit(CUDA_MEMSET_NODE_PARAMS fill, CUstream handle, bool async)
{
    TD_ENTER_STREAM(stream, handle);
    if (fill.width == 0 || fill.height == 0)
        return CUDA_SUCCESS;
    size_t row_size, span;
    TD_VALID(!__builtin_mul_overflow(fill.width, fill.elementSize, &row_size) &&
             !__builtin_mul_overflow(fill.pitch, fill.height - 1, &span) &&
             !__builtin_add_overflow(span, row_size, &span));
    TD_VALID(fill.dst % fill.elementSize == 0);
    TD_VALID(fill.height == 1 || (fill.pitch >= row_size && fill.pitch % fill.elementSize == 0));
    const td_allocation *allocation = td_allocation_at(fill.dst);
    TD_VALID(td_allocation_holds(allocation, fill.dst, span));
    bool waits = !async && (td_allocation_on_host(allocation) || allocation->sync_memops);
    if (!async)
        TD_TRY(td_capture_refuse(stream));
    td_work *work = td_work_create(CU_GRAPH_NODE_TYPE_MEMSET, run_fill, 0);
    work->fill = fill;
    TD_TRY(td_stream_submit(stream, work));
    return waits ? td_stream_drain(stream) : CUDA_SUCCESS;
}

CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t count)
{
    return cuMemsetD2D8_v2(to, 0, value, count, 1);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream handle)
{
    return cuMemsetD2D8Async(to, 0, value, count, 1, handle);
}

CUresult cuMemsetD2D8_v2(CUdeviceptr to, size_t pitch, unsigned char value, size_t width, size_t height)
{
    return submit((CUDA_MEMSET_NODE_PARAMS){to, pitch, value, sizeof value, width, height}, NULL, false);
}

CUresult cuMemsetD2D8Async(CUdeviceptr to, size_t pitch, unsigned char value, size_t width, size_t height,
                           CUstream handle)
{
    return submit((CUDA_MEMSET_NODE_PARAMS){to, pitch, value, sizeof value, width, height}, handle, true);
}

CUresult cuMemsetD16_v2(CUdeviceptr to, unsigned short value, size_t count)
{
    return cuMemsetD2D16_v2(to, 0, value, count, 1);
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t count, CUstream handle)
{
    return cuMemsetD2D16Async(to, 0, value, count, 1, handle);
}

CUresult cuMemsetD2D16_v2(CUdeviceptr to, size_t pitch, unsigned short value, size_t width, size_t height)
{
    return submit((CUDA_MEMSET_NODE_PARAMS){to, pitch, value, sizeof value, width, height}, NULL, false);
}

CUresult cuMemsetD2D16Async(CUdeviceptr to, size_t pitch, unsigned short value, size_t width, size_t height,
                            CUstream handle)
{
    return submit((CUDA_MEMSET_NODE_PARAMS){to, pitch, value, sizeof value, width, height}, handle, true);
}

CUresult cuMemsetD32_v2(CUdeviceptr to, unsigned value, size_t count)
{
    return cuMemsetD2D32_v2(to, 0, value, count, 1);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream handle)
{
    return cuMemsetD2D32Async(to, 0, value, count, 1, handle);
}

CUresult cuMemsetD2D32_v2(CUdeviceptr to, size_t pitch, unsigned value, size_t width, size_t height)
{
    return submit((CUDA_MEMSET_NODE_PARAMS){to, pitch, value, sizeof value, width, height}, NULL, false);
}

CUresult cuMemsetD2D32Async(CUdeviceptr to, size_t pitch, unsigned value, size_t width, size_t height, CUstream handle)
{
    return submit((CUDA_MEMSET_NODE_PARAMS){to, pitch, value, sizeof value, width, height}, handle, true);
}
