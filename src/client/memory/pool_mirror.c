#include "client/memory/pool_mirror.h"

#include <sys/mman.h>

#include "client/memory/memory.h"
#include "client/memory/mirror.h"
#include "generated/client_calls.h"
#include "memwatch/mappings.h"

/* Its first and last pages may hold other allocations too. */
static void let_go(ob_range *range)
{
    ob_mirror_let_go(range);
    uint64_t first = ob_align_up(range->base, ob_page_size());
    uint64_t end = (range->base + range->size) & ~(ob_page_size() - 1);
    if (first < end)
        madvise(ob_pointer_to(first), end - first, MADV_DONTNEED);
}

CUresult ob_pool_mirror_open(ob_thread *thread, const ob_memory_facts *facts, CUmemoryPool pool)
{
    ob_range *range;
    CUresult result = ob_range_add_device(thread, facts->address, facts->size, OB_RANGE_PINNED, NULL, NULL, &range);
    if (result != CUDA_SUCCESS)
        return result;
    uint64_t serial = range->serial;
    range->pool = ob_handle_of(pool);
    range->in_pool = range->base;
    range->let_go = let_go;
    if ((result = ob_mirror_adopt(thread, range)) != CUDA_SUCCESS)
        ob_memory_forget(facts->address, serial);
    return result;
}

/* The worker touches a mirror's memory at any time, so the mirror ends before the free, and after the stream's work. */
CUresult ob_pool_mirror_free(ob_thread *thread, const ob_range *range, ob_stream *stream)
{
    uint64_t base = range->base, serial = range->serial;
    CUstream handle = stream->handle;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED; /* the program asked for no wait */
    ob_cuThreadExchangeStreamCaptureMode(thread, &mode);
    CUresult result = ob_stream_synchronize(thread, stream);
    ob_cuThreadExchangeStreamCaptureMode(thread, &mode);
    if (result != CUDA_SUCCESS || (range = ob_memory_with_serial(base, serial)) == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    result = ob_mirror_close_owned(thread, &range->node);
    ob_memory_forget(base, serial);
    if (result == CUDA_SUCCESS)
        result = ob_submit_cuMemFreeAsync(thread, OB_WAIT, base, handle);
    ob_stream_note_work_by_handle(thread, handle);
    return result;
}
