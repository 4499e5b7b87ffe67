/* Batches. All of one is checked first, and then each copy goes its own way: they need no order among themselves. */
#include "client/memory/array.h"
#include "client/memory/host_memory.h"
#include "client/memory/order.h"
#include "client/memory/paging.h"
#include "client/model/capture.h"
#include "client/session/entry.h"
#include "client/transfer/pitched_copy.h"
#include "generated/client_calls.h"
#include "protocol/cuda/box.h"

typedef struct batch {
    size_t count;
    const CUDA_MEMCPY3D_BATCH_OP *operations; /* or else all the rest */
    const CUdeviceptr *targets, *sources;
    const size_t *sizes, *firsts;
    const CUmemcpyAttributes *attributes;
    size_t attribute_count, attribute; /* the one that applied last */
} batch;

static CUmemcpy3DOperand pointer_operand(CUdeviceptr address)
{
    return (CUmemcpy3DOperand){.type = CU_MEMCPY_OPERAND_TYPE_POINTER, .op.ptr.ptr = address};
}

/* `index` counts up from zero. */
static CUDA_MEMCPY3D_BATCH_OP operation_at(batch *all, size_t index)
{
    if (all->operations != NULL)
        return all->operations[index];
    if (index == 0)
        all->attribute = 0;
    else if (all->attribute + 1 < all->attribute_count && all->firsts[all->attribute + 1] == index)
        all->attribute++;
    const CUmemcpyAttributes *attributes = &all->attributes[all->attribute];
    return (CUDA_MEMCPY3D_BATCH_OP){pointer_operand(all->sources[index]),
                                    pointer_operand(all->targets[index]),
                                    {all->sizes[index], 1, 1},
                                    attributes->srcAccessOrder,
                                    attributes->flags};
}

/* Of a block, a pixel of packed video, or a sample of the first plane. */
static size_t unusual_element_size(CUarray_format format)
{
    switch (format) {
    case CU_AD_FORMAT_NV12:
    case CU_AD_FORMAT_NV16:
    case CU_AD_FORMAT_Y444_PLANAR8:
    case CU_AD_FORMAT_YUV444_8bit_SemiPlanar:
        return 1;
    case CU_AD_FORMAT_P010:
    case CU_AD_FORMAT_P016:
    case CU_AD_FORMAT_P210:
    case CU_AD_FORMAT_P216:
    case CU_AD_FORMAT_Y444_PLANAR10:
    case CU_AD_FORMAT_YUV444_16bit_SemiPlanar:
    case CU_AD_FORMAT_YUY2:
        return 2;
    case CU_AD_FORMAT_Y210:
    case CU_AD_FORMAT_Y216:
    case CU_AD_FORMAT_AYUV:
    case CU_AD_FORMAT_Y410:
        return 4;
    case CU_AD_FORMAT_Y416:
    case CU_AD_FORMAT_BC1_UNORM:
    case CU_AD_FORMAT_BC1_UNORM_SRGB:
    case CU_AD_FORMAT_BC4_UNORM:
    case CU_AD_FORMAT_BC4_SNORM:
        return 8;
    default:
        return format >= CU_AD_FORMAT_BC1_UNORM && format <= CU_AD_FORMAT_BC7_UNORM_SRGB ? 16 : 0;
    }
}

/* Sets `*element` if the operand is an array. It must agree with any earlier one. */
static CUresult find_element_size(ob_thread *thread, const CUmemcpy3DOperand *operand, size_t *element)
{
    if (operand->type != CU_MEMCPY_OPERAND_TYPE_ARRAY)
        return operand->type == CU_MEMCPY_OPERAND_TYPE_POINTER ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    size_t earlier = *element;
    CUDA_ARRAY3D_DESCRIPTOR shape;
    CUresult result = ob_array_element_size(thread, operand->op.array.array, element);
    if (result == CUDA_SUCCESS && *element == 0 &&
        (result = ob_cuArray3DGetDescriptor_v2(thread, &shape, operand->op.array.array)) == CUDA_SUCCESS &&
        (*element = unusual_element_size(shape.Format)) == 0)
        return ob_unsupported("a batch of copies with an array format that is newer than CUDA 13.0");
    return result == CUDA_SUCCESS && earlier != 0 && earlier != *element ? CUDA_ERROR_INVALID_VALUE : result;
}

static bool describe_end(const CUmemcpy3DOperand *operand, CUextent3D extent, size_t element, ob_box_end *end)
{
    if (operand->type == CU_MEMCPY_OPERAND_TYPE_ARRAY) {
        CUoffset3D at = operand->op.array.offset;
        *end = (ob_box_end){.type = CU_MEMORYTYPE_ARRAY,
                            .array = operand->op.array.array,
                            .x = ob_box_product(at.x, element),
                            .y = at.y,
                            .z = at.z};
        return true;
    }
    size_t row = operand->op.ptr.rowLength != 0 ? operand->op.ptr.rowLength : extent.width;
    size_t rows = operand->op.ptr.layerHeight != 0 ? operand->op.ptr.layerHeight : extent.height;
    *end = (ob_box_end){.type = CU_MEMORYTYPE_UNIFIED,
                        .device = operand->op.ptr.ptr,
                        .pitch = ob_box_product(row, element),
                        .height = rows};
    return row >= extent.width && rows >= extent.height;
}

static CUresult plan(ob_thread *thread, const CUDA_MEMCPY3D_BATCH_OP *operation, ob_box_copy *copy)
{
    size_t element = 0;
    CUresult result = find_element_size(thread, &operation->src, &element);
    if (result == CUDA_SUCCESS)
        result = find_element_size(thread, &operation->dst, &element);
    if (result != CUDA_SUCCESS)
        return result;
    element = ob_max(element, 1);
    CUextent3D extent = operation->extent;
    copy->box =
        (ob_box){.width = ob_box_product(extent.width, element), .height = extent.height, .depth = extent.depth};
    bool valid = operation->srcAccessOrder >= CU_MEMCPY_SRC_ACCESS_ORDER_STREAM &&
                 operation->srcAccessOrder <= CU_MEMCPY_SRC_ACCESS_ORDER_ANY &&
                 (operation->flags & ~(unsigned)CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE) == 0 &&
                 describe_end(&operation->src, extent, element, &copy->box.from) &&
                 describe_end(&operation->dst, extent, element, &copy->box.to);
    return valid ? ob_box_copy_plan(thread, copy) : CUDA_ERROR_INVALID_VALUE;
}

static CUresult run(ob_thread *thread, CUmemcpySrcAccessOrder order, ob_box_copy *copy)
{
    if (ob_box_is_empty(&copy->box) || ob_capture_includes(copy->stream))
        return ob_box_copy_run(thread, copy, false);
    ob_place *from = &copy->from;
    CUresult result = CUDA_SUCCESS;
    if (order == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM && from->kind == OB_PLACE_PAGEABLE &&
        ob_order_may_be_held(thread, copy->stream))
        result = ob_stream_synchronize(thread, copy->stream);
    bool done_on_return = order == CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL;
    ob_pager *pager = NULL;
    size_t span = 0;
    if (done_on_return && (ob_place_is_host(from) || (from->range != NULL && from->range->kind == OB_RANGE_MANAGED))) {
        *from = (ob_place){.address = from->address, .kind = OB_PLACE_PAGEABLE, .sure = true};
        pager = ob_paging_pager_for(thread, from->address, span = ob_box_span(&copy->box, &copy->box.from));
    }
    if (pager != NULL) { /* the link may read it in place */
        ob_pause();
        ob_pager_hold(pager, from->address, span);
        ob_resume();
    }
    if (result == CUDA_SUCCESS)
        result = ob_box_copy_run(thread, copy, false);
    if (pager != NULL)
        ob_pager_release(pager, from->address, span);
    return result == CUDA_SUCCESS && done_on_return && from->kind == OB_PLACE_WORKER
               ? ob_stream_synchronize(thread, copy->stream)
               : result;
}

static CUresult copy_all(ob_thread *thread, batch *all, bool valid, size_t *failed, CUstream handle)
{
    ob_box_copy copy = {.kind = OB_BOX_3D};
    if (failed != NULL)
        *failed = SIZE_MAX;
    CUresult result = ob_stream_resolve(thread, handle, &copy.stream);
    if (result != CUDA_SUCCESS || !valid || all->count == 0 || copy.stream == &copy.stream->context->legacy)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    for (size_t step = 0; result == CUDA_SUCCESS && step < 2 * all->count; step++) {
        ob_commands_catch_up(thread);
        CUDA_MEMCPY3D_BATCH_OP operation = operation_at(all, step % all->count);
        result = plan(thread, &operation, &copy);
        if (result == CUDA_SUCCESS && all->operations != NULL && ob_box_is_empty(&copy.box))
            result = CUDA_ERROR_INVALID_VALUE;
        if (result == CUDA_SUCCESS && step >= all->count)
            result = run(thread, operation.srcAccessOrder, &copy);
        if (result != CUDA_SUCCESS && failed != NULL)
            *failed = step % all->count;
    }
    return result;
}

static bool has_valid_lists(const batch *all)
{
    bool valid = all->targets != NULL && all->sources != NULL && all->sizes != NULL && all->attributes != NULL &&
                 all->firsts != NULL && all->attribute_count > 0 && all->attribute_count <= all->count &&
                 all->firsts[0] == 0;
    for (size_t i = 1; valid && i < all->attribute_count; i++)
        valid = all->firsts[i] > all->firsts[i - 1] && all->firsts[i] < all->count;
    return valid;
}

// NOLINTBEGIN(readability-non-const-parameter): the driver's prototypes
CUresult ob_cuMemcpyBatchAsync(ob_thread *thread, CUdeviceptr *dsts, CUdeviceptr *srcs, size_t *sizes, size_t count,
                               CUmemcpyAttributes *attrs, size_t *attrsIdxs, size_t numAttrs, size_t *failIdx,
                               CUstream hStream)
{
    batch all = {count, NULL, dsts, srcs, sizes, attrsIdxs, attrs, numAttrs, 0};
    return copy_all(thread, &all, has_valid_lists(&all), failIdx, hStream);
}
// NOLINTEND(readability-non-const-parameter)

CUresult ob_cuMemcpy3DBatchAsync(ob_thread *thread, size_t numOps, CUDA_MEMCPY3D_BATCH_OP *opList, size_t *failIdx,
                                 unsigned long long flags, CUstream hStream)
{
    return copy_all(thread, &(batch){.count = numOps, .operations = opList}, opList != NULL && flags == 0, failIdx,
                    hStream);
}

CUresult ob_cuMemBatchDecompressAsync(ob_thread *thread, CUmemDecompressParams *paramsArray, size_t count,
                                      unsigned int flags, size_t *errorIndex, CUstream stream)
{
    size_t size = paramsArray != NULL ? ob_array_size(count, sizeof *paramsArray) : 0;
    CUresult result =
        size <= OB_MAX_MESSAGE_BODY ? ob_host_memory_scan(thread, paramsArray, size) : CUDA_ERROR_INVALID_VALUE;
    return result == CUDA_SUCCESS
               ? ob_call_cuMemBatchDecompressAsync(thread, paramsArray, count, flags, errorIndex, stream)
               : result;
}
