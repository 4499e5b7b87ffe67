#include "client/kernel/stream_value.h"

#include "client/memory/host_memory.h"
#include "client/memory/order.h"
#include "generated/client_calls.h"

enum { LARGEST_BATCH = 255 };

/* Shares the host memory that an operation names, and clears `*sure` unless the driver is known to accept it. */
static CUresult prepare(ob_thread *thread, CUdeviceptr address, size_t size, uint64_t value, bool usual_flags,
                        bool *sure)
{
    const uint64_t addresses[] = {address, size == sizeof value ? value : 0};
    CUresult result = ob_host_memory_scan(thread, addresses, sizeof addresses);
    const ob_range *range = ob_range_at(address);
    if (range != NULL && range->is_drivers)
        return CUDA_ERROR_INVALID_VALUE; /* these calls take no managed memory */
    *sure &= usual_flags && address % size == 0 && ob_ranges_cover(thread, address, size);
    return result;
}

static bool is_usual_wait(unsigned flags)
{
    return flags <= CU_STREAM_WAIT_VALUE_NOR;
}

static bool is_usual_write(unsigned flags)
{
    return flags <= CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER;
}

static CUresult before_write(ob_thread *thread, ob_stream *stream, CUdeviceptr address)
{
    CUresult result = ob_order_before_write(thread, stream, ob_range_at(address), sizeof(cuuint64_t));
    return result == CUDA_SUCCESS ? ob_order_meet_other_processes(thread, stream) : result;
}

static CUresult note_work(ob_thread *thread, ob_stream *stream, bool waits, CUresult result)
{
    return result == CUDA_SUCCESS && waits ? ob_order_after_wait(thread, stream)
                                           : ob_stream_note_work(stream, 0, result);
}

static bool is_wait(CUstreamBatchMemOpType operation)
{
    return operation == CU_STREAM_MEM_OP_WAIT_VALUE_32 || operation == CU_STREAM_MEM_OP_WAIT_VALUE_64;
}

static size_t size_of(CUstreamBatchMemOpType operation)
{
    bool is_wide = operation == CU_STREAM_MEM_OP_WAIT_VALUE_64 || operation == CU_STREAM_MEM_OP_WRITE_VALUE_64;
    return is_wide ? sizeof(cuuint64_t) : sizeof(cuuint32_t);
}

CUresult ob_stream_value(ob_thread *thread, CUstreamBatchMemOpType operation, CUstream handle, CUdeviceptr address,
                         cuuint64_t value, unsigned flags)
{
    ob_stream *stream;
    bool sure = true, waits = is_wait(operation);
    size_t size = size_of(operation);
    CUresult result =
        prepare(thread, address, size, value, waits ? is_usual_wait(flags) : is_usual_write(flags), &sure);
    if (result != CUDA_SUCCESS || (result = ob_stream_resolve(thread, handle, &stream)) != CUDA_SUCCESS ||
        (!waits && (result = before_write(thread, stream, address)) != CUDA_SUCCESS))
        return result;
    ob_how how = ob_stream_how(stream, sure);
    if (size == sizeof value)
        result = (waits ? ob_submit_cuStreamWaitValue64_v2
                        : ob_submit_cuStreamWriteValue64_v2)(thread, how, stream->handle, address, value, flags);
    else
        result = (waits ? ob_submit_cuStreamWaitValue32_v2 : ob_submit_cuStreamWriteValue32_v2)(
            thread, how, stream->handle, address, (cuuint32_t)value, flags);
    return note_work(thread, stream, waits, result);
}

static CUresult prepare_in_batch(ob_thread *thread, const CUstreamBatchMemOpParams *each, bool *sure)
{
    size_t size = size_of(each->operation);
    switch (each->operation) {
    case CU_STREAM_MEM_OP_WAIT_VALUE_32:
    case CU_STREAM_MEM_OP_WAIT_VALUE_64:
        return prepare(thread, each->waitValue.address, size, 0, is_usual_wait(each->waitValue.flags), sure);
    case CU_STREAM_MEM_OP_WRITE_VALUE_32:
    case CU_STREAM_MEM_OP_WRITE_VALUE_64:
        return prepare(thread, each->writeValue.address, size, each->writeValue.value64,
                       is_usual_write(each->writeValue.flags), sure);
    default:
        *sure &= each->operation == CU_STREAM_MEM_OP_BARRIER &&
                 each->memoryBarrier.flags <= CU_STREAM_MEMORY_BARRIER_TYPE_GPU;
        return CUDA_SUCCESS;
    }
}

CUresult ob_cuStreamBatchMemOp_v2(ob_thread *thread, CUstream handle, unsigned int count,
                                  CUstreamBatchMemOpParams *paramArray, unsigned int flags)
{
    bool sure = paramArray != NULL && count > 0 && count <= LARGEST_BATCH && flags == 0;
    CUresult result = CUDA_SUCCESS;
    bool waits = false;
    CUdeviceptr written = 0; /* in host memory, if any write is */
    for (unsigned i = 0; paramArray != NULL && result == CUDA_SUCCESS && i < count; i++) {
        const CUstreamBatchMemOpParams *each = &paramArray[i];
        result = prepare_in_batch(thread, each, &sure);
        waits |= is_wait(each->operation);
        const ob_range *range = ob_range_at(written);
        if ((each->operation == CU_STREAM_MEM_OP_WRITE_VALUE_32 ||
             each->operation == CU_STREAM_MEM_OP_WRITE_VALUE_64) &&
            (range == NULL || !ob_range_has_mirror(thread, range)))
            written = each->writeValue.address;
    }
    ob_stream *stream;
    if (result != CUDA_SUCCESS || (result = ob_stream_resolve(thread, handle, &stream)) != CUDA_SUCCESS ||
        (written != 0 && (result = before_write(thread, stream, written)) != CUDA_SUCCESS))
        return result;
    result =
        ob_submit_cuStreamBatchMemOp_v2(thread, ob_stream_how(stream, sure), stream->handle, count, paramArray, flags);
    return note_work(thread, stream, waits, result);
}
