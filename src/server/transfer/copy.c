#include "server/transfer/copy.h"

#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/memory/graph_memory.h"
#include "server/progress/host_call.h"
#include "server/progress/mirror.h"
#include "server/progress/progress.h"

bool ob_copy_may_touch(CUdeviceptr address, size_t size)
{
    unsigned type;
    return size == 0 || ob_mirror_covers(address, size) || ob_graph_memory_covers(address, size) ||
           ob_driver.cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) == CUDA_SUCCESS;
}

CUresult ob_serve_cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream)
{
    if (!ob_copy_may_touch(dst, ByteCount) || !ob_copy_may_touch(src, ByteCount))
        return CUDA_ERROR_INVALID_VALUE;
    return ob_driver.cuMemcpyAsync(dst, src, ByteCount, hStream);
}

CUresult ob_copy_upload(ob_mover move, const void *to, const void *bytes, size_t size, CUstream stream,
                        ob_ticket ticket)
{
    ob_lease lease;
    CUresult result = bytes != NULL ? ob_staging_lease(size, &lease) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return ob_progress_refuse(result, ticket);
    memcpy(lease.bytes, bytes, size);
    return ob_progress_mark(move(to, lease.bytes, size, stream), stream, &lease, ticket, 0);
}

CUresult ob_copy_move_to_device(const void *to, void *staged, size_t size, CUstream stream)
{
    return ob_driver.cuMemcpyHtoDAsync_v2(*(const CUdeviceptr *)to, staged, size, stream);
}

CUresult ob_serve_obUpload(CUdeviceptr to, const void *bytes, size_t size, CUstream stream, ob_ticket ticket)
{
    return ob_copy_upload(ob_copy_move_to_device, &to, bytes, size, stream, ticket);
}

CUresult ob_serve_obUploadBulk(CUdeviceptr to, size_t size, CUstream stream, ob_ticket ticket)
{
    ob_call *call = ob_call_current();
    if (call->landed == NULL && call->bulk.size == 0 && size >= OB_TRANSFER_MIN)
        return ob_progress_mark_bare(stream, ticket);
    if ((call->landed != NULL ? call->landed_size : call->bulk.size) != size)
        ob_call_malformed(call);
    if (call->landed == NULL)
        return ob_serve_obUpload(to, call->bulk.bytes, size, stream, ticket);
    ob_lease lease = ob_staging_landed(call->landed);
    if (!ob_staging_pin(&lease))
        return ob_serve_obUpload(to, lease.bytes, size, stream, ticket);
    call->landed = NULL;
    return ob_progress_mark(ob_copy_move_to_device(&to, lease.bytes, size, stream), stream, &lease, ticket, 0);
}

typedef struct fetch {
    uint64_t id;
    void *bytes;
    size_t size;
    bool has_bytes; /* which hold while there have been no more than `diffs` */
    uint64_t diffs;
} fetch;

static void run_fetch(void *argument)
{
    const fetch *wanted = argument;
    if (wanted->has_bytes && ob_mirror_diffs_received() <= wanted->diffs)
        ob_host_call_announce(wanted->id);
    else
        ob_host_call_run(wanted->id, CUDA_SUCCESS, wanted->bytes, wanted->size);
}

static CUresult queue_fetch(ob_mover move, const void *to, CUstream stream, fetch asked)
{
    size_t size = asked.size;
    /* The request lives at the front of the lease, which ends even if a fault skips the fetch. */
    ob_lease lease;
    CUresult result = ob_staging_lease(ob_array_size(size, 1) + sizeof(fetch), &lease);
    if (result != CUDA_SUCCESS)
        return result;
    fetch *wanted = (fetch *)lease.bytes;
    *wanted = asked;
    wanted->bytes = wanted + 1;
    if (asked.has_bytes)
        memcpy(wanted->bytes, asked.bytes, size);
    result = ob_driver.cuLaunchHostFunc(stream, run_fetch, wanted);
    if (result != CUDA_SUCCESS)
        return ob_progress_mark(result, stream, &lease, 0, 0);
    result = move(to, wanted->bytes, size, stream);
    CUresult marked = ob_progress_mark(CUDA_SUCCESS, stream, &lease, 0, 0);
    return result != CUDA_SUCCESS ? result : marked;
}

CUresult ob_copy_upload_later(ob_mover move, const void *to, size_t size, CUstream stream, uint64_t id)
{
    return queue_fetch(move, to, stream, (fetch){.id = id, .size = size});
}

CUresult ob_serve_obUploadUnlessStale(CUdeviceptr to, const void *bytes, size_t size, CUstream stream, uint64_t id,
                                      uint64_t diffs)
{
    return queue_fetch(ob_copy_move_to_device, &to, stream, (fetch){id, (void *)bytes, size, bytes != NULL, diffs});
}

CUresult ob_serve_obUploadLater(CUdeviceptr to, size_t size, CUstream stream, uint64_t id)
{
    return ob_copy_upload_later(ob_copy_move_to_device, &to, size, stream, id);
}

CUresult ob_copy_download(ob_mover move, const void *from, size_t size, CUstream stream, ob_ticket ticket)
{
    ob_lease lease;
    CUresult result = ob_staging_lease(size, &lease);
    if (result != CUDA_SUCCESS)
        return ob_progress_refuse(result, ticket);
    result = move(from, lease.bytes, size, stream);
    return ob_progress_mark(result, stream, &lease, ticket, size);
}

static CUresult move_from_device(const void *from, void *staged, size_t size, CUstream stream)
{
    return ob_driver.cuMemcpyDtoHAsync_v2(staged, *(const CUdeviceptr *)from, size, stream);
}

CUresult ob_serve_obDownload(CUdeviceptr from, size_t size, CUstream stream, ob_ticket ticket)
{
    return ob_copy_download(move_from_device, &from, size, stream, ticket);
}

CUresult ob_serve_obDownloadNow(void *bytes, CUdeviceptr from, size_t size, CUstream stream)
{
    ob_lease lease;
    CUresult result = bytes != NULL ? ob_staging_lease(size, &lease) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return result;
    result = ob_driver.cuMemcpyDtoHAsync_v2(lease.bytes, from, size, stream);
    if (result == CUDA_SUCCESS) {
        CUstreamCaptureMode mode = ob_driver_relax_mode();
        result = ob_driver.cuStreamSynchronize(stream);
        ob_driver_restore_mode(mode);
    }
    if (result == CUDA_SUCCESS)
        memcpy(bytes, lease.bytes, size);
    ob_staging_end_lease(&lease);
    return result;
}
