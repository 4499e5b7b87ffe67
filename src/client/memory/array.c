#include "client/memory/array.h"

#include "client/session/records.h"
#include "generated/client_calls.h"
#include "protocol/cuda/array.h"

/* Also of a mipmapped array, which only owns its levels. An array with no record is merely never sure. */
typedef struct array {
    ob_node node;
    const ob_context *context;
    CUDA_ARRAY3D_DESCRIPTOR shape;
} array;

CUresult ob_array_element_size(ob_thread *thread, CUarray handle, size_t *size)
{
    const array *known = ob_record_find(OB_HANDLE_CUarray, handle);
    CUDA_ARRAY3D_DESCRIPTOR shape;
    CUresult result = known != NULL ? CUDA_SUCCESS : ob_cuArray3DGetDescriptor_v2(thread, &shape, handle);
    if (result == CUDA_SUCCESS)
        *size = ob_array_element_bytes(known != NULL ? &known->shape : &shape);
    return result;
}

static bool fits(size_t offset, size_t count, size_t room)
{
    return offset <= room && count <= room - offset;
}

size_t ob_array_accepts(const ob_box *box, const ob_box_end *end, const ob_context *context)
{
    const array *known = ob_record_find(OB_HANDLE_CUarray, end->array);
    const unsigned plain_flags =
        CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_SURFACE_LDST | CUDA_ARRAY3D_CUBEMAP | CUDA_ARRAY3D_TEXTURE_GATHER;
    if (known == NULL || known->context != context || (known->shape.Flags & ~plain_flags) != 0)
        return 0;
    size_t element = ob_array_element_bytes(&known->shape);
    bool accepted = element != 0 && end->x % element == 0 && box->width % element == 0 &&
                    fits(end->x, box->width, known->shape.Width * element) &&
                    fits(end->y, box->height, ob_max(known->shape.Height, 1)) &&
                    fits(end->z, box->depth, ob_max(known->shape.Depth, 1));
    return accepted ? element : 0;
}

static void note(int kind, const void *handle, ob_node *owner, const ob_context *context, CUDA_ARRAY3D_DESCRIPTOR shape)
{
    array *record = ob_record_ensure(kind, ob_handle_of(handle), sizeof *record, owner, NULL);
    if (record != NULL) {
        record->context = context;
        record->shape = shape;
    }
}

CUresult ob_cuArrayCreate_v2(ob_thread *thread, CUarray *pHandle, const CUDA_ARRAY_DESCRIPTOR *wanted)
{
    CUresult result = ob_call_cuArrayCreate_v2(thread, pHandle, wanted);
    if (result == CUDA_SUCCESS)
        note(OB_HANDLE_CUarray, *pHandle, &thread->context->node, thread->context,
             (CUDA_ARRAY3D_DESCRIPTOR){wanted->Width, wanted->Height, 0, wanted->Format, wanted->NumChannels, 0});
    return result;
}

CUresult ob_cuArray3DCreate_v2(ob_thread *thread, CUarray *pHandle, const CUDA_ARRAY3D_DESCRIPTOR *wanted)
{
    CUresult result = ob_call_cuArray3DCreate_v2(thread, pHandle, wanted);
    if (result == CUDA_SUCCESS)
        note(OB_HANDLE_CUarray, *pHandle, &thread->context->node, thread->context, *wanted);
    return result;
}

CUresult ob_cuMipmappedArrayCreate(ob_thread *thread, CUmipmappedArray *pHandle, const CUDA_ARRAY3D_DESCRIPTOR *wanted,
                                   unsigned int numMipmapLevels)
{
    CUresult result = ob_call_cuMipmappedArrayCreate(thread, pHandle, wanted, numMipmapLevels);
    if (result == CUDA_SUCCESS)
        note(OB_HANDLE_CUmipmappedArray, *pHandle, &thread->context->node, thread->context, *wanted);
    return result;
}

/* Records a level or a plane, which dies with the whole. */
static CUresult note_part(ob_thread *thread, CUresult result, const CUarray *part, int whole_kind, const void *whole)
{
    CUDA_ARRAY3D_DESCRIPTOR shape;
    if (result != CUDA_SUCCESS || ob_record_find(OB_HANDLE_CUarray, *part) != NULL ||
        ob_recall_cuArray3DGetDescriptor_v2(thread, 0, &shape, *part) != CUDA_SUCCESS)
        return result;
    array *owner = ob_record_find(whole_kind, whole);
    if (owner != NULL)
        note(OB_HANDLE_CUarray, *part, &owner->node, owner->context, shape);
    return result;
}

CUresult ob_cuMipmappedArrayGetLevel(ob_thread *thread, CUarray *pLevelArray, CUmipmappedArray whole,
                                     unsigned int level)
{
    CUresult result = ob_recall_cuMipmappedArrayGetLevel(thread, ob_record_state(whole), pLevelArray, whole, level);
    return note_part(thread, result, pLevelArray, OB_HANDLE_CUmipmappedArray, whole);
}

CUresult ob_cuArrayGetPlane(ob_thread *thread, CUarray *pPlaneArray, CUarray whole, unsigned int planeIdx)
{
    CUresult result = ob_recall_cuArrayGetPlane(thread, ob_record_state(whole), pPlaneArray, whole, planeIdx);
    return note_part(thread, result, pPlaneArray, OB_HANDLE_CUarray, whole);
}

/* The runtime asks before each copy. The answer holds for as long as the array has a record. */
static uint64_t salt_of(CUarray handle)
{
    static uint64_t last;
    return ob_record_find(OB_HANDLE_CUarray, handle) != NULL ? 0 : ++last;
}

CUresult ob_cuArrayGetDescriptor_v2(ob_thread *thread, CUDA_ARRAY_DESCRIPTOR *pArrayDescriptor, CUarray hArray)
{
    return ob_recall_cuArrayGetDescriptor_v2(thread, salt_of(hArray), pArrayDescriptor, hArray);
}

CUresult ob_cuArray3DGetDescriptor_v2(ob_thread *thread, CUDA_ARRAY3D_DESCRIPTOR *pArrayDescriptor, CUarray hArray)
{
    return ob_recall_cuArray3DGetDescriptor_v2(thread, salt_of(hArray), pArrayDescriptor, hArray);
}
