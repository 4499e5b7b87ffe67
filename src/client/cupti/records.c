#include "client/cupti/records.h"

#include <cupti_runtime_cbid.h>

#include "base/table.h"
#include "client/model/ranges.h"
#include "client/session/lock.h"
#include "client/session/window.h"

#define AS(driver, runtime) [OB_OP_##driver] = CUPTI_RUNTIME_TRACE_CBID_##runtime

static const uint16_t runtime_ids[OB_OP_COUNT] = {
    AS(cuLaunchKernel, cudaLaunchKernel_v7000),
    AS(cuLaunchKernelEx, cudaLaunchKernelExC_v11060),
    AS(cuLaunchCooperativeKernel, cudaLaunchCooperativeKernel_v9000),
    AS(cuLaunchHostFunc, cudaLaunchHostFunc_v10000),
    AS(cuGraphLaunch, cudaGraphLaunch_v10000),
    AS(cuGraphInstantiateWithFlags, cudaGraphInstantiateWithFlags_v11040),
    AS(cuMemcpy, cudaMemcpy_v3020),
    AS(cuMemcpyHtoD_v2, cudaMemcpy_v3020),
    AS(cuMemcpyDtoH_v2, cudaMemcpy_v3020),
    AS(cuMemcpyDtoD_v2, cudaMemcpy_v3020),
    AS(cuMemcpyAsync, cudaMemcpyAsync_v3020),
    AS(cuMemcpyHtoDAsync_v2, cudaMemcpyAsync_v3020),
    AS(cuMemcpyDtoHAsync_v2, cudaMemcpyAsync_v3020),
    AS(cuMemcpyDtoDAsync_v2, cudaMemcpyAsync_v3020),
    AS(cuMemcpy2D_v2, cudaMemcpy2D_v3020),
    AS(cuMemcpy2DUnaligned_v2, cudaMemcpy2D_v3020),
    AS(cuMemcpy2DAsync_v2, cudaMemcpy2DAsync_v3020),
    AS(cuMemcpy3D_v2, cudaMemcpy3D_v3020),
    AS(cuMemcpy3DAsync_v2, cudaMemcpy3DAsync_v3020),
    AS(cuMemcpyPeer, cudaMemcpyPeer_v4000),
    AS(cuMemcpyPeerAsync, cudaMemcpyPeerAsync_v4000),
    AS(cuMemsetD8_v2, cudaMemset_v3020),
    AS(cuMemsetD8Async, cudaMemsetAsync_v3020),
    AS(cuMemsetD2D8_v2, cudaMemset2D_v3020),
    AS(cuMemsetD2D8Async, cudaMemset2DAsync_v3020),
    AS(cuCtxSynchronize, cudaDeviceSynchronize_v3020),
    AS(cuCtxSynchronize_v2, cudaDeviceSynchronize_v3020),
    AS(cuStreamSynchronize, cudaStreamSynchronize_v3020),
    AS(cuStreamWaitEvent, cudaStreamWaitEvent_v3020),
    AS(cuEventRecord, cudaEventRecord_v3020),
    AS(cuEventRecordWithFlags, cudaEventRecordWithFlags_v11010),
    AS(cuEventSynchronize, cudaEventSynchronize_v3020),
    AS(cuMemAlloc_v2, cudaMalloc_v3020),
    AS(cuMemAllocManaged, cudaMallocManaged_v6000),
    AS(cuMemAllocAsync, cudaMallocAsync_v11020),
    AS(cuMemFree_v2, cudaFree_v3020),
    AS(cuMemFreeAsync, cudaFreeAsync_v11020),
    AS(cuMemHostAlloc, cudaHostAlloc_v3020),
    AS(cuMemFreeHost, cudaFreeHost_v3020),
    AS(cuMemHostRegister_v2, cudaHostRegister_v4000),
    AS(cuMemHostUnregister, cudaHostUnregister_v4000),
    AS(cuMemGetInfo_v2, cudaMemGetInfo_v3020),
};

CUpti_CallbackId ob_cupti_runtime_id(ob_op op)
{
    return runtime_ids[op];
}

static bool is_pageable(uint64_t address)
{
    return address != 0 && ob_range_at(address) == NULL && !ob_window_is_servers(address);
}

static uint64_t host_end(CUmemorytype type, const void *host, CUdeviceptr unified)
{
    return type == CU_MEMORYTYPE_HOST ? ob_handle_of(host) : type == CU_MEMORYTYPE_UNIFIED ? unified : 0;
}

#define READ_ENDS(type)                                                                                                \
    for (const type *box = *(const type *const *)call->parameters; box != NULL; box = NULL) {                          \
        ends[0] = host_end(box->dstMemoryType, box->dstHost, box->dstDevice);                                          \
        ends[1] = host_end(box->srcMemoryType, box->srcHost, box->srcDevice);                                          \
    }

static CUpti_ActivityMemoryKind host_memory_of(const ob_traced_call *call)
{
    uint64_t ends[2] = {0};
    switch (call->op) {
    case OB_OP_cuMemcpy:
    case OB_OP_cuMemcpyAsync:
    case OB_OP_cuMemcpyHtoD_v2:
    case OB_OP_cuMemcpyHtoDAsync_v2:
    case OB_OP_cuMemcpyDtoH_v2:
    case OB_OP_cuMemcpyDtoHAsync_v2:
        memcpy(ends, call->parameters, sizeof ends);
        break;
    case OB_OP_cuMemcpy2D_v2:
    case OB_OP_cuMemcpy2DUnaligned_v2:
    case OB_OP_cuMemcpy2DAsync_v2:
        READ_ENDS(CUDA_MEMCPY2D)
        break;
    case OB_OP_cuMemcpy3D_v2:
    case OB_OP_cuMemcpy3DAsync_v2:
        READ_ENDS(CUDA_MEMCPY3D)
        break;
    default:
        return call->op == OB_OP_cuGraphLaunch ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED : CUPTI_ACTIVITY_MEMORY_KIND_UNKNOWN;
    }
    ob_lock();
    bool has_pageable = is_pageable(ends[0]) || is_pageable(ends[1]);
    ob_unlock();
    return has_pageable ? CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE : CUPTI_ACTIVITY_MEMORY_KIND_PINNED;
}

uint32_t ob_cupti_graph_id(const void *handle)
{
    return (uint32_t)(ob_hash(0, &handle, sizeof handle) % INT32_MAX) + 1;
}

ob_cupti_terms ob_cupti_terms_of(const ob_traced_call *call)
{
    bool is_graph = call->op == OB_OP_cuGraphLaunch;
    return (ob_cupti_terms){host_memory_of(call), is_graph || strstr(call->name, "Async") != NULL,
                            is_graph ? ob_cupti_graph_id(*(const CUgraphExec *)call->parameters) : 0};
}

static uint8_t memory_kind(ob_work_memory memory, CUpti_ActivityMemoryKind host)
{
    return memory == OB_WORK_HOST    ? host
           : memory == OB_WORK_ARRAY ? CUPTI_ACTIVITY_MEMORY_KIND_ARRAY
                                     : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
}

static uint8_t copy_kind(const ob_work_record *copy)
{
#define KIND(name) CUPTI_ACTIVITY_MEMCPY_KIND_##name
    static const uint8_t kinds[OB_WORK_MEMORIES][OB_WORK_MEMORIES] = {
        [OB_WORK_DEVICE] = {KIND(DTOD), KIND(DTOH), KIND(DTOA), KIND(PTOP)},
        [OB_WORK_HOST] = {KIND(HTOD), KIND(HTOH), KIND(HTOA)},
        [OB_WORK_ARRAY] = {KIND(ATOD), KIND(ATOH), KIND(ATOA)},
    };
#undef KIND
    return kinds[copy->from][copy->to];
}

#define COMMON_MEMBERS                                                                                                 \
    .start = ob_cupti_clock_translate(clock, from->start), .end = ob_cupti_clock_translate(clock, from->end),          \
    .deviceId = (uint32_t)from->device, .contextId = from->context, .streamId = from->stream,                          \
    .correlationId = from->correlation, .graphId = terms.graph,                                                        \
    .graphNodeId = terms.graph != 0 ? (uint64_t)terms.graph << 32 | from->graph_node : 0

ob_cupti_record ob_cupti_record_of(const ob_work *work, ob_cupti_terms terms, const ob_cupti_clock *clock)
{
    const ob_work_record *from = &work->record;
    ob_cupti_record to;
    memset(&to, 0, sizeof to);
    if (from->kind == OB_WORK_KERNEL)
        to.kernel = (CUpti_ActivityKernel10){.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                             COMMON_MEMBERS,
                                             .name = work->name,
                                             .gridX = (int32_t)from->grid[0],
                                             .gridY = (int32_t)from->grid[1],
                                             .gridZ = (int32_t)from->grid[2],
                                             .blockX = (int32_t)from->block[0],
                                             .blockY = (int32_t)from->block[1],
                                             .blockZ = (int32_t)from->block[2],
                                             .staticSharedMemory = (int32_t)from->static_shared,
                                             .dynamicSharedMemory = (int32_t)from->dynamic_shared,
                                             .localMemoryPerThread = from->local_bytes,
                                             .registersPerThread = (uint16_t)from->registers};
    else if (from->kind == OB_WORK_COPY)
        to.copy = (CUpti_ActivityMemcpy6){.kind = CUPTI_ACTIVITY_KIND_MEMCPY,
                                          COMMON_MEMBERS,
                                          .bytes = from->bytes,
                                          .copyKind = copy_kind(from),
                                          .srcKind = memory_kind(from->from, terms.host_memory),
                                          .dstKind = memory_kind(from->to, terms.host_memory),
                                          .flags = terms.is_async ? CUPTI_ACTIVITY_FLAG_MEMCPY_ASYNC : 0,
                                          .copyCount = 1};
    else
        to.memset = (CUpti_ActivityMemset4){.kind = CUPTI_ACTIVITY_KIND_MEMSET,
                                            COMMON_MEMBERS,
                                            .bytes = from->bytes,
                                            .value = from->value,
                                            .flags = terms.is_async ? CUPTI_ACTIVITY_FLAG_MEMSET_ASYNC : 0,
                                            .memoryKind = memory_kind(from->to, CUPTI_ACTIVITY_MEMORY_KIND_PINNED)};
    return to;
}
