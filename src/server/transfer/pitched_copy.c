#include "server/transfer/pitched_copy.h"

#include "protocol/cuda/box.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/memory/graph_memory.h"
#include "server/progress/mirror.h"
#include "server/progress/progress.h"
#include "server/transfer/copy.h"
#include "server/transfer/parcel.h"

static bool ask(void *answer, CUpointer_attribute attribute, uint64_t address)
{
    return ob_driver.cuPointerGetAttribute(answer, attribute, address) == CUDA_SUCCESS;
}

/* The driver takes host memory that it does not know for the worker's own, so all the rows must lie in one thing that
 * it knows. A copy that starts in device memory it checks by itself. */
static CUresult check_memory(const ob_box *box, ob_box_end *end)
{
    if (end->type == CU_MEMORYTYPE_DEVICE)
        return CUDA_SUCCESS;
    ob_box_specify(box, end);
    uint64_t start = ob_box_start(end), base;
    size_t span = ob_box_span(box, end), size;
    unsigned type, base_type;
    if (span == 0)
        return CUDA_SUCCESS;
    if (span >= OB_WIRE_TOO_LARGE || start - ob_box_base(end) >= OB_WIRE_TOO_LARGE)
        return CUDA_ERROR_INVALID_VALUE;
    if (ob_mirror_covers(start, span))
        return CUDA_SUCCESS;
    if (end->type != CU_MEMORYTYPE_HOST && ob_graph_memory_covers(ob_box_base(end), start - ob_box_base(end) + span))
        return CUDA_SUCCESS;
    if (!ask(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, start) ||
        !ask(&base_type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, ob_box_base(end)) || type != base_type)
        return CUDA_ERROR_INVALID_VALUE;
    if (type == CU_MEMORYTYPE_DEVICE) {
        end->device = ob_box_base(end);
        end->type = CU_MEMORYTYPE_UNIFIED;
        return CUDA_SUCCESS;
    }
    bool inside = ask(&base, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, start) &&
                  ask(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, start) && start - base + span <= size;
    return inside ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult import_end(const ob_box *box, ob_box_end *end, bool is_peer)
{
    ob_call *call = ob_call_current();
    if (end->context != NULL && !is_peer)
        return CUDA_ERROR_INVALID_VALUE;
    end->context = ob_call_import(call, OB_HANDLE_CUcontext, ob_handle_of(end->context));
    bool is_array = end->type == CU_MEMORYTYPE_ARRAY;
    end->array = is_array ? ob_call_import(call, OB_HANDLE_CUarray, ob_handle_of(end->array)) : NULL;
    return is_array || call->refusal != CUDA_SUCCESS ? call->refusal : check_memory(box, end);
}

static CUresult import_box(ob_box *box, bool is_peer)
{
    CUresult result = import_end(box, &box->from, is_peer);
    return result == CUDA_SUCCESS ? import_end(box, &box->to, is_peer) : result;
}

CUresult ob_pitched_copy_import(CUDA_MEMCPY3D *copy)
{
    ob_box box = {.plain = *copy};
    CUresult result = import_box(&box, false);
    *copy = box.plain;
    return result;
}

void ob_pitched_copy_export(CUDA_MEMCPY3D *copy)
{
    ob_call_export_weak(ob_call_current(), OB_HANDLE_CUarray, &copy->srcArray);
    ob_call_export_weak(ob_call_current(), OB_HANDLE_CUarray, &copy->dstArray);
}

typedef struct box_copy {
    ob_box box;
    ob_box_call kind;
    bool downloads;
} box_copy;

static CUresult queue(const ob_box *box, ob_box_call kind, CUstream stream)
{
    if (kind == OB_BOX_2D)
        return ob_driver.cuMemcpy2DAsync_v2(&(CUDA_MEMCPY2D){OB_BOX_FLAT_MEMBERS(box->plain)}, stream);
    return kind == OB_BOX_PEER ? ob_driver.cuMemcpy3DPeerAsync(&box->peer, stream)
                               : ob_driver.cuMemcpy3DAsync_v2(&box->plain, stream);
}

/* A box that is checked as one thing must not be copied as another. */
static bool is_well_formed(const ob_box *box, ob_box_call kind)
{
    return box != NULL && (kind != OB_BOX_2D || (box->depth == 1 && box->from.z == 0 && box->to.z == 0));
}

CUresult ob_serve_obBoxCopy(const ob_box *box, ob_box_call kind, CUstream stream)
{
    if (!is_well_formed(box, kind))
        return CUDA_ERROR_INVALID_VALUE;
    ob_box imported = *box;
    CUresult result = import_box(&imported, kind == OB_BOX_PEER);
    return result == CUDA_SUCCESS ? queue(&imported, kind, stream) : result;
}

static CUresult move_box(const void *far_end, void *staged, size_t size, CUstream stream)
{
    box_copy copy = *(const box_copy *)far_end;
    ob_box *box = &copy.box;
    ob_box_end *near = copy.downloads ? &box->to : &box->from, *far = copy.downloads ? &box->from : &box->to;
    if (size != ob_box_size(box))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = import_end(box, far, copy.kind == OB_BOX_PEER);
    *near = (ob_box_end){.type = CU_MEMORYTYPE_HOST,
                         .host = ob_handle_of(staged),
                         .context = far->context,
                         .pitch = box->width,
                         .height = box->height};
    return result == CUDA_SUCCESS ? queue(box, copy.kind, stream) : result;
}

CUresult ob_serve_obBoxUpload(const ob_box *box, ob_box_call kind, const void *bytes, size_t size, CUstream stream)
{
    if (!is_well_formed(box, kind))
        return CUDA_ERROR_INVALID_VALUE;
    return ob_copy_upload(move_box, &(box_copy){*box, kind, false}, bytes, size, stream, 0);
}

CUresult ob_serve_obBoxUploadLater(const ob_box *box, ob_box_call kind, CUstream stream, uint64_t id)
{
    if (!is_well_formed(box, kind))
        return CUDA_ERROR_INVALID_VALUE;
    return ob_copy_upload_later(move_box, &(box_copy){*box, kind, false}, ob_box_size(box), stream, id);
}

CUresult ob_serve_obBoxUploadParcel(const ob_box *box, ob_box_call kind, size_t size, ob_handle stream, int background)
{
    if (!is_well_formed(box, kind))
        return ob_call_malformed(ob_call_current());
    return ob_parcel_upload(move_box, &(box_copy){*box, kind, false}, size, stream, 0, background);
}

CUresult ob_serve_obBoxDownload(const ob_box *box, ob_box_call kind, CUstream stream, ob_ticket ticket)
{
    if (!is_well_formed(box, kind))
        return ob_progress_refuse(CUDA_ERROR_INVALID_VALUE, ticket);
    return ob_copy_download(move_box, &(box_copy){*box, kind, true}, ob_box_size(box), stream, ticket);
}

CUresult ob_serve_cuMemBatchDecompressAsync(CUmemDecompressParams *paramsArray, size_t count, unsigned int flags,
                                            size_t *errorIndex, CUstream stream)
{
    for (size_t i = 0; paramsArray != NULL && i < count; i++) {
        const CUmemDecompressParams *one = &paramsArray[i];
        if (ob_copy_may_touch(ob_handle_of(one->src), 1) && ob_copy_may_touch(ob_handle_of(one->dst), 1) &&
            (one->dstActBytes == NULL || ob_copy_may_touch(ob_handle_of(one->dstActBytes), sizeof *one->dstActBytes)))
            continue;
        if (errorIndex != NULL)
            *errorIndex = i;
        return CUDA_ERROR_INVALID_VALUE;
    }
    return ob_driver.cuMemBatchDecompressAsync(paramsArray, count, flags, errorIndex, stream);
}
