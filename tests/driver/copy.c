/* Copies. Which of them wait is what matters here: see `must_finish`. */
#include "allocation.h"
#include "array.h"
#include "stream.h"

enum { STAGING_BYTES = 64 << 10 }; /* a pageable upload beyond this waits for its stream */

typedef enum waiting { ASYNC, SYNC } waiting;

typedef struct side {
    td_box box;
    bool must_be_known; /* the caller called it a device address */
    bool host, sync_memops;
} side;

static CUresult run_copy(const td_work *work, CUstream stream)
{
    (void)stream;
    const td_box *to = &work->copy.to, *from = &work->copy.from;
    if (!to->pageable)
        TD_TRY(td_allocation_fault_if_gone((CUdeviceptr)to->start));
    if (from->start != NULL && !from->pageable)
        TD_TRY(td_allocation_fault_if_gone((CUdeviceptr)from->start));
    const char *source = from->start != NULL ? from->start : (const char *)work->payload;
    for (size_t z = 0; z < work->copy.depth; z++)
        for (size_t y = 0; y < work->copy.height; y++)
            memmove(to->start + z * to->slice_pitch + y * to->row_pitch,
                    source + z * from->slice_pitch + y * from->row_pitch, work->copy.width);
    return CUDA_SUCCESS;
}

static CUresult classify(side *end, size_t width, size_t height, size_t depth)
{
    CUdeviceptr start = (CUdeviceptr)end->box.start;
    const td_allocation *allocation = td_allocation_at(start);
    TD_VALID(start != 0 && (height == 1 || end->box.row_pitch >= width));
    end->box.pageable = allocation == NULL;
    end->host = allocation == NULL || td_allocation_on_host(allocation);
    end->sync_memops = allocation != NULL && allocation->sync_memops;
    size_t span = (depth - 1) * end->box.slice_pitch + (height - 1) * end->box.row_pitch + width;
    TD_VALID(allocation != NULL ? td_allocation_holds(allocation, start, span) : !end->must_be_known);
    return CUDA_SUCCESS;
}

static bool must_finish(const side *to, const side *from, waiting mode)
{
    if ((to->host && from->host) || to->box.pageable || from->box.pageable)
        return true;
    return mode == SYNC && (to->host || from->host || to->sync_memops || from->sync_memops);
}

static CUresult copy_box(side to, side from, size_t width, size_t height, size_t depth, CUstream handle, waiting mode)
{
    TD_ENTER_STREAM(stream, handle);
    if (width == 0 || height == 0 || depth == 0)
        return CUDA_SUCCESS;
    TD_TRY(classify(&to, width, height, depth));
    TD_TRY(classify(&from, width, height, depth));
    if (mode == SYNC)
        TD_TRY(td_capture_refuse(stream));
    bool captured = stream->capture != NULL;
    bool is_small_upload = !captured && !to.host && height == 1 && depth == 1 && width <= STAGING_BYTES;
    bool staged = is_small_upload && from.box.pageable;
    if (staged && mode == SYNC)
        TD_TRY(td_stream_drain(stream));
    /* As NVIDIA's driver does, though work in a stream that this one follows implicitly may yet write the source. */
    bool is_read_now = staged || (is_small_upload && from.host && stream->finished == stream->submitted);
    td_work *work = td_work_create(CU_GRAPH_NODE_TYPE_MEMCPY, run_copy, is_read_now ? width : 0);
    work->copy.to = to.box;
    work->copy.width = width;
    work->copy.height = height;
    work->copy.depth = depth;
    if (is_read_now)
        memcpy(work->payload, from.box.start, width);
    else
        work->copy.from = from.box;
    TD_TRY(td_stream_submit(stream, work));
    return !captured && !staged && must_finish(&to, &from, mode) ? td_stream_drain(stream) : CUDA_SUCCESS;
}

static side device(CUdeviceptr address)
{
    return (side){.box.start = (char *)address, .must_be_known = true};
}

static side anywhere(const void *address)
{
    return (side){.box.start = (char *)address};
}

static CUresult copy(side to, side from, size_t size, CUstream handle, waiting mode)
{
    return copy_box(to, from, size, 1, 1, handle, mode);
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    return copy(anywhere((void *)to), anywhere((void *)from), size, NULL, SYNC);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle)
{
    return copy(anywhere((void *)to), anywhere((void *)from), size, handle, ASYNC);
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size)
{
    return copy(device(to), anywhere(from), size, NULL, SYNC);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream handle)
{
    return copy(device(to), anywhere(from), size, handle, ASYNC);
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size)
{
    return copy(anywhere(to), device(from), size, NULL, SYNC);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream handle)
{
    return copy(anywhere(to), device(from), size, handle, ASYNC);
}

CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    return copy(device(to), device(from), size, NULL, SYNC);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle)
{
    return copy(device(to), device(from), size, handle, ASYNC);
}

static CUresult locate(CUmemorytype type, const void *host, CUdeviceptr address, side *end)
{
    TD_VALID(type >= CU_MEMORYTYPE_HOST && type <= CU_MEMORYTYPE_UNIFIED);
    *end = anywhere(type == CU_MEMORYTYPE_HOST ? host : (void *)address);
    end->must_be_known = type == CU_MEMORYTYPE_DEVICE;
    return CUDA_SUCCESS;
}

static td_box box_at(const char *origin, size_t pitch, size_t rows, size_t x, size_t y, size_t z)
{
    return (td_box){(char *)((uintptr_t)origin + (z * rows + y) * pitch + x), pitch, pitch * rows, false};
}

/* A pitch or a height of 0 stands for the least that would do. */
static bool fits(size_t *room, size_t start, size_t size)
{
    if (*room == 0)
        *room = start + size;
    return start + size <= *room;
}

static CUresult copy_3d(const CUDA_MEMCPY3D *c, CUstream handle, waiting mode)
{
    TD_VALID(c != NULL);
    CUDA_MEMCPY3D linear = *c;
    TD_TRY(td_arrays_resolve(&linear));
    c = &linear;
    side to, from;
    TD_TRY(locate(c->dstMemoryType, c->dstHost, c->dstDevice, &to));
    TD_TRY(locate(c->srcMemoryType, c->srcHost, c->srcDevice, &from));
    TD_VALID(c->WidthInBytes == 0 || c->Height == 0 || c->Depth == 0 ||
             (fits(&linear.dstPitch, c->dstXInBytes, c->WidthInBytes) && fits(&linear.dstHeight, c->dstY, c->Height) &&
              fits(&linear.srcPitch, c->srcXInBytes, c->WidthInBytes) && fits(&linear.srcHeight, c->srcY, c->Height)));
    to.box = box_at(to.box.start, c->dstPitch, c->dstHeight, c->dstXInBytes, c->dstY, c->dstZ);
    from.box = box_at(from.box.start, c->srcPitch, c->srcHeight, c->srcXInBytes, c->srcY, c->srcZ);
    return copy_box(to, from, c->WidthInBytes, c->Height, c->Depth, handle, mode);
}

static CUresult copy_2d(const CUDA_MEMCPY2D *c, CUstream handle, waiting mode)
{
    TD_VALID(c != NULL);
#define SAME(field) .field = c->field
    CUDA_MEMCPY3D flat = {SAME(srcXInBytes), SAME(srcY),      SAME(srcMemoryType), SAME(srcHost),  SAME(srcDevice),
                          SAME(srcArray),    SAME(srcPitch),  SAME(dstXInBytes),   SAME(dstY),     SAME(dstMemoryType),
                          SAME(dstHost),     SAME(dstDevice), SAME(dstArray),      SAME(dstPitch), SAME(WidthInBytes),
                          SAME(Height),      .Depth = 1};
#undef SAME
    if (flat.Height == 1 && flat.srcY == 0 && flat.dstY == 0) /* no pitch matters */
        flat.srcPitch = flat.dstPitch = 0;
    return copy_3d(&flat, handle, mode);
}

CUresult cuMemcpy2D_v2(const CUDA_MEMCPY2D *description)
{
    return copy_2d(description, NULL, SYNC);
}

CUresult cuMemcpy2DUnaligned_v2(const CUDA_MEMCPY2D *description)
{
    return copy_2d(description, NULL, SYNC);
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *description, CUstream handle)
{
    return copy_2d(description, handle, ASYNC);
}

CUresult cuMemcpy3D_v2(const CUDA_MEMCPY3D *description)
{
    return copy_3d(description, NULL, SYNC);
}

CUresult cuMemcpy3DAsync_v2(const CUDA_MEMCPY3D *description, CUstream handle)
{
    return copy_3d(description, handle, ASYNC);
}

CUresult cuMemcpy3DPeerAsync(const CUDA_MEMCPY3D_PEER *description, CUstream handle)
{
    TD_VALID(description != NULL);
    CUstreamCaptureStatus status;
    if (cuStreamIsCapturing(handle, &status) == CUDA_SUCCESS && status != CU_STREAM_CAPTURE_STATUS_NONE)
        return cuStreamQuery(handle); /* which is refused, as this is */
    CUDA_MEMCPY3D plain;              /* the same, but for the contexts, which it has room for */
    return copy_3d(memcpy(&plain, description, sizeof plain), handle, ASYNC);
}
