/* Arrays of 32-bit channels or BC1 or BC7 blocks, their mipmaps, and texture and surface objects that only remember
 * what they are of. */
#include "array.h"

#include "allocation.h"
#include "stream.h"

enum { MAX_LEVELS = 16, MAX_TEXTURES = 64 };

struct CUarray_st {
    td_object object;
    CUDA_ARRAY3D_DESCRIPTOR shape;
    CUdeviceptr start;
};

struct CUmipmappedArray_st {
    td_object object;
    CUarray levels[MAX_LEVELS];
};

static void release_array(void *object)
{
    td_allocation *memory = td_allocation_at(((CUarray)object)->start);
    if (memory != NULL) /* else it went first, with their context */
        td_object_destroy(memory);
    free(object);
}

static const td_kind array_kind = {release_array};
static const td_kind mipmap_kind = {free};

/* The same array as one of plain elements: a block stands for four rows of four texels. */
static CUDA_ARRAY3D_DESCRIPTOR in_elements(CUDA_ARRAY3D_DESCRIPTOR shape)
{
    if (shape.Format != CU_AD_FORMAT_BC1_UNORM && shape.Format != CU_AD_FORMAT_BC7_UNORM)
        return shape;
    unsigned words = shape.Format == CU_AD_FORMAT_BC1_UNORM ? 2 : 4;
    return (CUDA_ARRAY3D_DESCRIPTOR){
        (shape.Width + 3) / 4, (shape.Height + 3) / 4, shape.Depth, CU_AD_FORMAT_UNSIGNED_INT32, words, shape.Flags};
}

static CUresult create(CUcontext context, void *owner, CUDA_ARRAY3D_DESCRIPTOR shape, CUarray *array)
{
    TD_VALID(array != NULL && shape.Width > 0 && shape.NumChannels > 0 && shape.NumChannels <= 4);
    CUDA_ARRAY3D_DESCRIPTOR plain = in_elements(shape);
    TD_REQUIRE(plain.Format == CU_AD_FORMAT_UNSIGNED_INT32 || plain.Format == CU_AD_FORMAT_FLOAT,
               CUDA_ERROR_NOT_SUPPORTED);
    td_allocation *memory;
    size_t size = plain.Width * plain.NumChannels * 4 * ob_max(plain.Height, 1) * ob_max(plain.Depth, 1);
    TD_TRY(td_allocation_map(context, TD_DEVICE, size, &memory));
    *array = td_object_create(&array_kind, sizeof **array, owner);
    (*array)->shape = shape;
    (*array)->start = memory->start;
    return CUDA_SUCCESS;
}

CUresult cuArray3DCreate_v2(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(shape != NULL);
    return create(context, context, *shape, array);
}

CUresult cuArrayCreate_v2(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *flat)
{
    TD_VALID(flat != NULL);
    return cuArray3DCreate_v2(
        array, &(CUDA_ARRAY3D_DESCRIPTOR){flat->Width, flat->Height, 0, flat->Format, flat->NumChannels, 0});
}

CUresult cuArray3DGetDescriptor_v2(CUDA_ARRAY3D_DESCRIPTOR *shape, CUarray array)
{
    TD_ENTER();
    TD_REQUIRE(td_object_is(array, &array_kind), CUDA_ERROR_INVALID_HANDLE);
    TD_VALID(shape != NULL);
    *shape = array->shape;
    return CUDA_SUCCESS;
}

static CUresult destroy(void *handle, const td_kind *kind)
{
    TD_ENTER_CONTEXT(context);
    TD_TRY(td_context_drain(context));
    TD_REQUIRE(td_object_is(handle, kind), CUDA_ERROR_INVALID_HANDLE);
    td_object_destroy(handle);
    return CUDA_SUCCESS;
}

CUresult cuArrayDestroy(CUarray array)
{
    return destroy(array, &array_kind);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *mipmap, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(mipmap != NULL && shape != NULL && levels <= MAX_LEVELS);
    *mipmap = td_object_create(&mipmap_kind, sizeof **mipmap, context);
    CUDA_ARRAY3D_DESCRIPTOR next = *shape;
    for (unsigned level = 0; level < levels; level++) {
        TD_TRY(create(context, *mipmap, next, &(*mipmap)->levels[level]));
        next.Width -= next.Width > 1 ? (next.Width + 1) / 2 : 0;
        next.Height -= next.Height > 1 ? (next.Height + 1) / 2 : 0;
        next.Depth -= next.Depth > 1 ? (next.Depth + 1) / 2 : 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuMipmappedArrayGetLevel(CUarray *array, CUmipmappedArray mipmap, unsigned level)
{
    TD_ENTER();
    TD_REQUIRE(td_object_is(mipmap, &mipmap_kind), CUDA_ERROR_INVALID_HANDLE);
    TD_VALID(array != NULL && level < MAX_LEVELS && mipmap->levels[level] != NULL);
    *array = mipmap->levels[level];
    return CUDA_SUCCESS;
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray mipmap)
{
    return destroy(mipmap, &mipmap_kind);
}

static CUresult resolve(const CUDA_MEMCPY3D *copy, CUarray array, const size_t at[3], CUmemorytype *type,
                        CUdeviceptr *start, size_t *pitch, size_t *height)
{
    if (*type != CU_MEMORYTYPE_ARRAY)
        return CUDA_SUCCESS;
    TD_REQUIRE(td_object_is(array, &array_kind), CUDA_ERROR_INVALID_HANDLE);
    CUDA_ARRAY3D_DESCRIPTOR plain = in_elements(array->shape);
    size_t element = (size_t)plain.NumChannels * 4;
    *type = CU_MEMORYTYPE_DEVICE;
    *start = array->start;
    *pitch = plain.Width * element;
    *height = ob_max(plain.Height, 1);
    TD_VALID(at[0] % element == 0 && at[0] + copy->WidthInBytes <= *pitch && at[1] + copy->Height <= *height &&
             at[2] + copy->Depth <= ob_max(array->shape.Depth, 1));
    return CUDA_SUCCESS;
}

CUresult td_arrays_resolve(CUDA_MEMCPY3D *c)
{
    TD_LOCKED();
    size_t from[] = {c->srcXInBytes, c->srcY, c->srcZ}, to[] = {c->dstXInBytes, c->dstY, c->dstZ};
    TD_TRY(resolve(c, c->srcArray, from, &c->srcMemoryType, &c->srcDevice, &c->srcPitch, &c->srcHeight));
    return resolve(c, c->dstArray, to, &c->dstMemoryType, &c->dstDevice, &c->dstPitch, &c->dstHeight);
}

static struct {
    bool used;
    CUDA_RESOURCE_DESC resource;
} textures[MAX_TEXTURES];

CUresult cuTexObjectCreate(CUtexObject *texture, const CUDA_RESOURCE_DESC *resource, const CUDA_TEXTURE_DESC *sampling,
                           const CUDA_RESOURCE_VIEW_DESC *view)
{
    (void)view;
    TD_ENTER_CONTEXT(context);
    TD_VALID(texture != NULL && resource != NULL && sampling != NULL);
    TD_VALID(resource->resType != CU_RESOURCE_TYPE_ARRAY || td_object_is(resource->res.array.hArray, &array_kind));
    for (*texture = 1; textures[*texture].used;)
        TD_REQUIRE(++*texture < MAX_TEXTURES, CUDA_ERROR_OUT_OF_MEMORY);
    textures[*texture].used = true;
    textures[*texture].resource = *resource;
    return CUDA_SUCCESS;
}

CUresult cuTexObjectGetResourceDesc(CUDA_RESOURCE_DESC *resource, CUtexObject texture)
{
    TD_ENTER();
    TD_VALID(resource != NULL && texture < MAX_TEXTURES && textures[texture].used);
    *resource = textures[texture].resource;
    return CUDA_SUCCESS;
}

CUresult cuTexObjectDestroy(CUtexObject texture)
{
    TD_ENTER();
    TD_VALID(texture < MAX_TEXTURES && textures[texture].used);
    textures[texture].used = false;
    return CUDA_SUCCESS;
}

CUresult cuSurfObjectCreate(CUsurfObject *surface, const CUDA_RESOURCE_DESC *resource)
{
    TD_VALID(resource != NULL && resource->resType == CU_RESOURCE_TYPE_ARRAY);
    return cuTexObjectCreate(surface, resource, &(CUDA_TEXTURE_DESC){0}, NULL);
}

CUresult cuSurfObjectGetResourceDesc(CUDA_RESOURCE_DESC *resource, CUsurfObject surface)
{
    return cuTexObjectGetResourceDesc(resource, surface);
}

CUresult cuSurfObjectDestroy(CUsurfObject surface)
{
    return cuTexObjectDestroy(surface);
}
