/* Work that meets the host: host functions, callbacks, and words that a stream writes or waits for. */
#include <unistd.h>

#include "allocation.h"
#include "stream.h"

static CUresult fault_of(CUstream stream)
{
    TD_LOCKED();
    return stream->context->device->fault;
}

static CUresult run_host_function(const td_work *work, CUstream stream)
{
    (void)stream;
    td_in_host_function = true;
    work->host.fn(work->host.userData);
    td_in_host_function = false;
    return CUDA_SUCCESS;
}

static CUresult run_callback(const td_work *work, CUstream stream)
{
    td_in_host_function = true;
    work->callback.function(work->callback.handle, fault_of(stream), work->callback.data);
    td_in_host_function = false;
    return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *data)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(function != NULL);
    td_work *work = td_work_create(CU_GRAPH_NODE_TYPE_HOST, run_host_function, 0);
    work->host = (CUDA_HOST_NODE_PARAMS){function, data};
    return td_stream_submit(stream, work);
}

CUresult cuStreamAddCallback(CUstream handle, CUstreamCallback function, void *data, unsigned flags)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(function != NULL && flags == 0);
    TD_TRY(td_capture_refuse(stream));
    td_work *work = td_work_create(CU_GRAPH_NODE_TYPE_HOST, run_callback, 0);
    work->runs_after_fault = true;
    work->callback.function = function;
    work->callback.handle = handle;
    work->callback.data = data;
    return td_stream_submit(stream, work);
}

static CUresult run_write(const td_work *work, CUstream stream)
{
    (void)stream;
    TD_TRY(td_allocation_fault_if_gone((CUdeviceptr)work->word.address));
    if (work->word.size == 4)
        __atomic_store_n((uint32_t *)work->word.address, (uint32_t)work->word.value, __ATOMIC_RELEASE);
    else
        __atomic_store_n((uint64_t *)work->word.address, work->word.value, __ATOMIC_RELEASE);
    return CUDA_SUCCESS;
}

static bool word_satisfies(const td_work *work)
{
    bool narrow = work->word.size == 4;
    uint64_t word = narrow ? __atomic_load_n((uint32_t *)work->word.address, __ATOMIC_ACQUIRE)
                           : __atomic_load_n((uint64_t *)work->word.address, __ATOMIC_ACQUIRE);
    uint64_t value = work->word.value;
    switch (work->word.flags) {
    case CU_STREAM_WAIT_VALUE_EQ:
        return word == value;
    case CU_STREAM_WAIT_VALUE_AND:
        return (word & value) != 0;
    case CU_STREAM_WAIT_VALUE_NOR:
        return (word | value) != (narrow ? UINT32_MAX : UINT64_MAX);
    default:
        return narrow ? (int32_t)(word - value) >= 0 : (int64_t)(word - value) >= 0;
    }
}

static CUresult run_wait(const td_work *work, CUstream stream)
{
    TD_TRY(td_allocation_fault_if_gone((CUdeviceptr)work->word.address));
    while (!word_satisfies(work) && fault_of(stream) == CUDA_SUCCESS)
        usleep(50);
    return CUDA_SUCCESS;
}

static CUresult submit_word(CUstream handle, bool wait, CUdeviceptr address, unsigned size, uint64_t value,
                            unsigned flags)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(flags <= (wait ? (unsigned)CU_STREAM_WAIT_VALUE_NOR : (unsigned)CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER));
    TD_VALID(address % size == 0 && td_allocation_holds(td_allocation_at(address), address, size));
    TD_VALID(td_allocation_at(address)->origin != TD_MANAGED);
    td_work *work = td_work_create(CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, wait ? run_wait : run_write, 0);
    work->word.address = (void *)address;
    work->word.size = size;
    work->word.value = value;
    work->word.flags = flags;
    return td_stream_submit(stream, work);
}

CUresult cuStreamWriteValue32_v2(CUstream handle, CUdeviceptr address, cuuint32_t value, unsigned flags)
{
    return submit_word(handle, false, address, sizeof value, value, flags);
}

CUresult cuStreamWriteValue64_v2(CUstream handle, CUdeviceptr address, cuuint64_t value, unsigned flags)
{
    return submit_word(handle, false, address, sizeof value, value, flags);
}

CUresult cuStreamWaitValue32_v2(CUstream handle, CUdeviceptr address, cuuint32_t value, unsigned flags)
{
    return submit_word(handle, true, address, sizeof value, value, flags);
}

CUresult cuStreamWaitValue64_v2(CUstream handle, CUdeviceptr address, cuuint64_t value, unsigned flags)
{
    return submit_word(handle, true, address, sizeof value, value, flags);
}

CUresult cuStreamBatchMemOp_v2(CUstream handle, unsigned count, CUstreamBatchMemOpParams *operations, unsigned flags)
{
    TD_VALID(operations != NULL && count > 0 && count < 256 && flags == 0);
    for (const CUstreamBatchMemOpParams *each = operations; each < operations + count; each++) {
        CUstreamBatchMemOpType type = each->operation;
        if (type == CU_STREAM_MEM_OP_BARRIER)
            continue;
        bool wait = type == CU_STREAM_MEM_OP_WAIT_VALUE_32 || type == CU_STREAM_MEM_OP_WAIT_VALUE_64;
        bool wide = type == CU_STREAM_MEM_OP_WAIT_VALUE_64 || type == CU_STREAM_MEM_OP_WRITE_VALUE_64;
        TD_VALID(wait || wide || type == CU_STREAM_MEM_OP_WRITE_VALUE_32);
        const struct CUstreamMemOpWaitValueParams_st *word = &each->waitValue; /* a write is laid out alike */
        TD_TRY(submit_word(handle, wait, word->address, wide ? 8 : 4, wide ? word->value64 : word->value, word->flags));
    }
    return CUDA_SUCCESS;
}
