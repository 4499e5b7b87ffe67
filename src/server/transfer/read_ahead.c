#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/progress/progress.h"

static bool queue_copies(const ob_device_span *spans, size_t count, uint8_t *to, CUstream stream)
{
    for (size_t i = 0; i < count; to += spans[i++].size)
        if (ob_driver.cuMemcpyDtoHAsync_v2(to, spans[i].address, spans[i].size, stream) != CUDA_SUCCESS)
            return false;
    return true;
}

CUresult ob_serve_obReadAhead(const ob_device_span *spans, size_t count, CUstream stream, ob_ticket ticket)
{
    if (spans == NULL || count > OB_READ_AHEAD_MAX_SPANS)
        return ob_call_malformed(ob_call_current());
    uint64_t is_whole;
    size_t size = sizeof is_whole;
    for (size_t i = 0; i < count; size += spans[i++].size)
        if (spans[i].size > OB_COPY_LARGEST_PIECE - size)
            return ob_call_malformed(ob_call_current());
    ob_lease lease;
    CUresult result = ob_staging_lease(size, &lease);
    if (result != CUDA_SUCCESS) {
        ob_progress_refuse(result, ticket);
        return CUDA_SUCCESS;
    }
    is_whole = queue_copies(spans, count, lease.bytes + sizeof is_whole, stream);
    memcpy(lease.bytes, &is_whole, sizeof is_whole);
    ob_progress_mark(CUDA_SUCCESS, stream, &lease, ticket, size);
    return CUDA_SUCCESS;
}
