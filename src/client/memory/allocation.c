#include "client/memory/allocation.h"

#include <stdlib.h>

#include "client/memory/reservation.h"
#include "client/memory/shareable.h"
#include "client/model/device.h"
#include "client/model/headroom.h"
#include "client/model/memo.h"
#include "generated/client_calls.h"

static ob_table allocations; /* by handle */

ob_allocation *ob_allocation_find(CUmemGenericAllocationHandle handle)
{
    return ob_table_get(&allocations, handle);
}

static void forget_if_unused(ob_allocation *allocation)
{
    if (allocation == NULL || allocation->references > 0 || allocation->mappings > 0)
        return;
    ob_table_remove(&allocations, allocation->handle);
    free(allocation);
}

void ob_allocation_note_unmapped(CUmemGenericAllocationHandle handle)
{
    ob_allocation *allocation = ob_allocation_find(handle);
    if (allocation != NULL)
        allocation->mappings--;
    forget_if_unused(allocation);
}

bool ob_allocation_may_drop_late(const ob_allocation *allocation)
{
    return allocation->references + allocation->mappings > 1 ||
           (allocation->is_ordinary && ob_headroom_is_little(allocation->properties.location.id, allocation->size));
}

/* Zero for properties with which only the driver can tell what an allocation takes, or whether it succeeds. */
static uint64_t kind_of(const CUmemAllocationProp *properties)
{
    bool is_plain = properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                    ob_device_exists(properties->location.id) && properties->allocFlags.compressionType == 0 &&
                    properties->allocFlags.usage == 0;
    return is_plain ? ob_hash(OB_OP_cuMemCreate, properties, sizeof *properties) : 0;
}

static CUresult create(ob_thread *thread, uint64_t name, ob_allocation *made, unsigned long long flags)
{
    const CUmemAllocationProp *properties = &made->properties;
    uint64_t kind = kind_of(properties);
    CUdevice device = properties->location.id;
    made->is_ordinary = kind != 0 && ob_memo_is_proven(thread, kind);
    bool is_sure = made->is_ordinary && made->size > 0 && made->size % OB_GRANULE == 0 && flags == 0 &&
                   ob_virtual_memory_is_calm(thread);
    if (is_sure && ob_headroom_take(device, made->size))
        return ob_submit_obAllocationDraw(thread, OB_POST, name, made->size, properties);
    ob_allocation_facts facts;
    CUresult result = ob_call_obAllocationCreate(thread, name, made->size, properties, flags,
                                                 kind != 0 ? ob_headroom_wish(device) : 0, &facts);
    if (result != CUDA_SUCCESS || properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE || !ob_device_exists(device))
        return result;
    ob_headroom_note_grant(thread, device, made->size, facts.grant);
    made->is_ordinary = kind != 0 && facts.has_same_properties && facts.granularity == OB_GRANULE;
    if (made->is_ordinary)
        ob_memo_prove(thread, kind);
    return CUDA_SUCCESS;
}

CUresult ob_cuMemCreate(ob_thread *thread, CUmemGenericAllocationHandle *handle, size_t size,
                        const CUmemAllocationProp *prop, unsigned long long flags)
{
    ob_shareable_sweep(thread);
    if (handle == NULL || prop == NULL)
        return ob_call_cuMemCreate(thread, handle, size, prop, flags);
    uint64_t name = ob_session_pick_handle(thread->session) | 1;
    ob_allocation *made = malloc(sizeof *made);
    if (made == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *made = (ob_allocation){ob_id_from_wire(thread->session, name), size, *prop, .references = 1};
    CUresult result = create(thread, name, made, flags);
    if (result == CUDA_SUCCESS && ob_table_put(&allocations, made->handle, made)) {
        *handle = made->handle;
        return CUDA_SUCCESS;
    }
    free(made);
    if (result == CUDA_SUCCESS)
        ob_submit_obAllocationRelease(thread, OB_POST, name);
    return result == CUDA_SUCCESS ? CUDA_ERROR_OUT_OF_MEMORY : result;
}

CUresult ob_cuMemRelease(ob_thread *thread, CUmemGenericAllocationHandle handle)
{
    ob_allocation *allocation = ob_allocation_find(handle);
    bool is_sure = allocation != NULL && allocation->references > 0 && ob_allocation_may_drop_late(allocation) &&
                   ob_virtual_memory_is_calm(thread);
    CUresult result =
        ob_submit_obAllocationRelease(thread, ob_post_if(is_sure), ob_id_to_wire(thread->session, handle));
    if (result == CUDA_SUCCESS && (allocation = ob_allocation_find(handle)) != NULL && allocation->references > 0) {
        allocation->references--;
        forget_if_unused(allocation);
    }
    return result;
}

CUresult ob_allocation_retain(ob_thread *thread, CUmemGenericAllocationHandle mapped, CUdeviceptr address)
{
    bool is_sure = ob_allocation_find(mapped) != NULL && ob_virtual_memory_is_calm(thread);
    CUresult result =
        ob_submit_obAllocationRetain(thread, ob_post_if(is_sure), ob_id_to_wire(thread->session, mapped), address);
    ob_allocation *allocation = result == CUDA_SUCCESS ? ob_allocation_find(mapped) : NULL;
    if (allocation != NULL)
        allocation->references++;
    return result;
}

CUresult ob_cuMemGetAllocationPropertiesFromHandle(ob_thread *thread, CUmemAllocationProp *prop,
                                                   CUmemGenericAllocationHandle handle)
{
    const ob_allocation *allocation = ob_allocation_find(handle);
    if (prop == NULL || allocation == NULL || allocation->references == 0 || !allocation->is_ordinary ||
        !ob_virtual_memory_is_calm(thread))
        return ob_call_cuMemGetAllocationPropertiesFromHandle(thread, prop, handle);
    *prop = allocation->properties;
    return CUDA_SUCCESS;
}

CUresult ob_cuMemExportToShareableHandle(ob_thread *thread, void *shareableHandle, CUmemGenericAllocationHandle handle,
                                         CUmemAllocationHandleType handleType, unsigned long long flags)
{
    ob_shareable shareable;
    CUresult result =
        ob_call_obAllocationExport(thread, shareableHandle != NULL ? &shareable : NULL, handle, handleType, flags);
    return result == CUDA_SUCCESS ? ob_shareable_hand_out(thread, &shareable, handleType, shareableHandle) : result;
}

CUresult ob_cuMemImportFromShareableHandle(ob_thread *thread, CUmemGenericAllocationHandle *handle, void *osHandle,
                                           CUmemAllocationHandleType shHandleType)
{
    ob_shareable shareable;
    CUresult result = ob_shareable_take_in(thread, osHandle, shHandleType, &shareable);
    if (result != CUDA_SUCCESS)
        return result;
    return ob_shareable_note_import(thread, ob_call_obAllocationImport(thread, handle, shareable, shHandleType));
}
