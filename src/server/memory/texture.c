/* Textures and surfaces. Objects keep the driver's own values, because kernels receive them. */
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/memory/array.h"

static CUresult import_resource(CUDA_RESOURCE_DESC *imported, const CUDA_RESOURCE_DESC *resource)
{
    if (resource == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    *imported = *resource;
    return ob_array_import(imported->resType, &imported->res);
}

static CUresult export_resource(CUresult result, CUDA_RESOURCE_DESC *resource)
{
    if (result == CUDA_SUCCESS && resource != NULL && resource->resType == CU_RESOURCE_TYPE_ARRAY)
        ob_array_export(OB_HANDLE_CUarray, &resource->res);
    if (result == CUDA_SUCCESS && resource != NULL && resource->resType == CU_RESOURCE_TYPE_MIPMAPPED_ARRAY)
        ob_array_export(OB_HANDLE_CUmipmappedArray, &resource->res);
    return result;
}

CUresult ob_serve_cuTexObjectCreate(CUtexObject *pTexObject, const CUDA_RESOURCE_DESC *pResDesc,
                                    const CUDA_TEXTURE_DESC *pTexDesc, const CUDA_RESOURCE_VIEW_DESC *pResViewDesc)
{
    CUDA_RESOURCE_DESC resource;
    CUresult result = import_resource(&resource, pResDesc);
    return result == CUDA_SUCCESS ? ob_driver.cuTexObjectCreate(pTexObject, &resource, pTexDesc, pResViewDesc) : result;
}

CUresult ob_serve_cuSurfObjectCreate(CUsurfObject *pSurfObject, const CUDA_RESOURCE_DESC *pResDesc)
{
    CUDA_RESOURCE_DESC resource;
    CUresult result = import_resource(&resource, pResDesc);
    return result == CUDA_SUCCESS ? ob_driver.cuSurfObjectCreate(pSurfObject, &resource) : result;
}

CUresult ob_serve_cuTexObjectGetResourceDesc(CUDA_RESOURCE_DESC *pResDesc, CUtexObject texObject)
{
    return export_resource(ob_driver.cuTexObjectGetResourceDesc(pResDesc, texObject), pResDesc);
}

CUresult ob_serve_cuSurfObjectGetResourceDesc(CUDA_RESOURCE_DESC *pResDesc, CUsurfObject surfObject)
{
    return export_resource(ob_driver.cuSurfObjectGetResourceDesc(pResDesc, surfObject), pResDesc);
}

static CUresult if_alive(CUresult result, ob_handle_kind kind, void *handle)
{
    if (handle != NULL)
        ob_array_forget_if_dead(kind, handle);
    return result;
}

CUresult ob_serve_cuTexRefGetArray(CUarray *phArray, CUtexref hTexRef)
{
    return if_alive(ob_driver.cuTexRefGetArray(phArray, hTexRef), OB_HANDLE_CUarray, phArray);
}

CUresult ob_serve_cuTexRefGetMipmappedArray(CUmipmappedArray *phMipmappedArray, CUtexref hTexRef)
{
    return if_alive(ob_driver.cuTexRefGetMipmappedArray(phMipmappedArray, hTexRef), OB_HANDLE_CUmipmappedArray,
                    phMipmappedArray);
}

CUresult ob_serve_cuSurfRefGetArray(CUarray *phArray, CUsurfref hSurfRef)
{
    return if_alive(ob_driver.cuSurfRefGetArray(phArray, hSurfRef), OB_HANDLE_CUarray, phArray);
}
