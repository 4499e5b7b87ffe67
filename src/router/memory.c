/* Calls about memory whose arguments or answers hold ordinals. */
#include <stdlib.h>
#include <string.h>

#include "router/lane.h"
#include "router/memory.h"

CUmemAccessDesc *ob_route_accesses(ob_route *route, const CUmemAccessDesc *accesses, size_t count)
{
    if (accesses == NULL)
        return NULL;
    CUmemAccessDesc *copy = calloc(ob_max(count, 1), sizeof *copy);
    if (copy == NULL)
        route->failure = CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t i = 0; copy != NULL && i < count; i++) {
        copy[i] = accesses[i];
        ob_route_location(route, &copy[i].location);
    }
    return copy;
}

CUresult ob_router_cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
    ob_route route = OB_ROUTE_ANYWHERE;
    ob_route_address(&route, ptr);
    CUmemAccessDesc *accesses = ob_route_accesses(&route, desc, count);
    CUresult result = OB_ROUTE_CALL(&route, cuMemSetAccess, ptr, size, accesses, count);
    free(accesses);
    return result;
}

CUresult ob_router_cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc *map, size_t count)
{
    ob_route route = OB_ROUTE_ANYWHERE;
    ob_route_handle(&route, pool);
    CUmemAccessDesc *accesses = ob_route_accesses(&route, map, count);
    CUresult result = OB_ROUTE_CALL(&route, cuMemPoolSetAccess, pool, accesses, count);
    free(accesses);
    return result;
}

CUresult ob_router_cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *prop,
                                                          CUmemGenericAllocationHandle handle)
{
    ob_route route = OB_ROUTE_ANYWHERE;
    ob_route_allocation(&route, &handle);
    CUresult result = OB_ROUTE_CALL(&route, cuMemGetAllocationPropertiesFromHandle, prop, handle);
    if (result == CUDA_SUCCESS)
        prop->location = ob_location_joined(route.server, prop->location);
    return result;
}

/* ---- Attributes ---- */

static void join_ordinals(int server, void *data, size_t size)
{
    for (size_t at = 0; at + sizeof(CUdevice) <= size; at += sizeof(CUdevice)) {
        CUdevice device;
        memcpy(&device, (char *)data + at, sizeof device);
        device = ob_device_joined(server, device);
        memcpy((char *)data + at, &device, sizeof device);
    }
}

static bool is_out_of_reach(CUpointer_attribute attribute, CUdeviceptr address)
{
    return attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER && ob_is_elsewhere(address, NULL);
}

static void join_attribute(int server, CUpointer_attribute attribute, void *data, CUdeviceptr address)
{
    uint64_t id;
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
        join_ordinals(server, data, sizeof(CUdevice));
    } else if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID || attribute == CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID) {
        memcpy(&id, data, sizeof id);
        id = ob_joined_id(server, id);
        memcpy(data, &id, sizeof id);
    } else if (is_out_of_reach(attribute, address)) {
        memset(data, 0, sizeof address);
    }
}

CUresult ob_router_cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr)
{
    if (is_out_of_reach(attribute, ptr))
        return CUDA_ERROR_INVALID_VALUE;
    ob_route route = OB_ROUTE_ANYWHERE;
    ob_route_address(&route, ptr);
    CUresult result = OB_ROUTE_CALL(&route, cuPointerGetAttribute, data, attribute, ptr);
    if (result == CUDA_SUCCESS)
        join_attribute(route.server, attribute, data, ptr);
    return result;
}

CUresult ob_router_cuPointerGetAttributes(unsigned int numAttributes, CUpointer_attribute *attributes, void **data,
                                          CUdeviceptr ptr)
{
    ob_route route = OB_ROUTE_ANYWHERE;
    ob_route_address(&route, ptr);
    route.needs_no_context = true; /* and is then answered without a round trip, whichever GPU has the memory */
    CUresult result = OB_ROUTE_CALL(&route, cuPointerGetAttributes, numAttributes, attributes, data, ptr);
    for (unsigned i = 0; result == CUDA_SUCCESS && i < numAttributes; i++)
        join_attribute(route.server, attributes[i], data[i], ptr);
    return result;
}

static bool is_about_devices(CUmem_range_attribute attribute)
{
    return attribute == CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION || attribute == CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY ||
           attribute == CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION;
}

/* Whether the attribute is the id of a location, and that location a device. */
static bool is_device_id(int server, CUmem_range_attribute attribute, CUdeviceptr address, size_t size)
{
    CUmemLocationType type = CU_MEM_LOCATION_TYPE_INVALID;
    bool is_preferred = attribute == CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_ID;
    if (is_preferred || attribute == CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_ID)
        ob_shims[server].cuMemRangeGetAttribute(&type, sizeof type,
                                                is_preferred ? CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE
                                                             : CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE,
                                                address, size);
    return type == CU_MEM_LOCATION_TYPE_DEVICE;
}

CUresult ob_router_cuMemRangeGetAttributes(void **data, size_t *dataSizes, CUmem_range_attribute *attributes,
                                           size_t numAttributes, CUdeviceptr devPtr, size_t count)
{
    ob_route route = OB_ROUTE_ANYWHERE;
    ob_route_address(&route, devPtr);
    CUresult result = ob_route_open(&route, "cuMemRangeGetAttributes");
    if (result == CUDA_SUCCESS)
        result =
            ob_shims[route.server].cuMemRangeGetAttributes(data, dataSizes, attributes, numAttributes, devPtr, count);
    for (size_t i = 0; result == CUDA_SUCCESS && i < numAttributes; i++)
        if (is_about_devices(attributes[i]) || is_device_id(route.server, attributes[i], devPtr, count))
            join_ordinals(route.server, data[i], dataSizes[i]);
    return ob_route_close(&route, result);
}

CUresult ob_router_cuMemRangeGetAttribute(void *data, size_t dataSize, CUmem_range_attribute attribute,
                                          CUdeviceptr devPtr, size_t count)
{
    return ob_router_cuMemRangeGetAttributes(&data, &dataSize, &attribute, 1, devPtr, count);
}

/* A prefetch moves nothing, and is only remembered by the server that allocated the memory. One that involves another
 * has nothing left to do but check the memory. */
CUresult ob_router_cuMemPrefetchAsync_v2(bool per_thread, CUdeviceptr devPtr, size_t count, CUmemLocation location,
                                         unsigned int flags, CUstream hStream)
{
    ob_route route = OB_ROUTE_ANYWHERE;
    ob_route_stream(&route, hStream = ob_stream_meant(hStream, per_thread));
    ob_route_location(&route, &location);
    ob_route_to(&route, ob_server_at(devPtr));
    int is_read_mostly;
    if (route.is_mixed)
        return cuMemRangeGetAttribute(&is_read_mostly, sizeof is_read_mostly, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY,
                                      devPtr, count);
    return OB_ROUTE_CALL(&route, cuMemPrefetchAsync_v2, devPtr, count, location, flags, hStream);
}

CUresult ob_router_cuMemPrefetchAsync(bool per_thread, CUdeviceptr devPtr, size_t count, CUdevice dstDevice,
                                      CUstream hStream)
{
    CUmemLocation to = {dstDevice == CU_DEVICE_CPU ? CU_MEM_LOCATION_TYPE_HOST : CU_MEM_LOCATION_TYPE_DEVICE,
                        dstDevice};
    return ob_router_cuMemPrefetchAsync_v2(per_thread, devPtr, count, to, 0, hStream);
}
