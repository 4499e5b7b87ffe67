#include "client/several/route.h"

#include "client/kernel/library.h"
#include "client/session/entry.h"

void ob_route_device(ob_route *route, CUdevice device)
{
    ob_route_to(route, ob_device_exists(device) ? ob_devices[device].session : NULL);
}

void ob_route_allocation(ob_route *route, CUmemGenericAllocationHandle handle)
{
    uint64_t number = (handle >> OB_ID_SESSION_SHIFT) - 1;
    ob_route_to(route, number < ob_session_count ? &ob_sessions[number] : NULL);
}

void ob_route_addresses(ob_route *route, const CUdeviceptr *addresses, size_t count)
{
    for (size_t i = 0; addresses != NULL && i < count; i++)
        ob_route_to(route, ob_window_holder(addresses[i]));
}

void ob_route_locations(ob_route *route, const void *array, size_t size, size_t element_size, size_t offset)
{
    for (size_t at = 0; array != NULL && size < OB_WIRE_TOO_LARGE && at < size; at += element_size) {
        const CUmemLocation *location = (const CUmemLocation *)((const uint8_t *)array + at + offset);
        if (location->type == CU_MEM_LOCATION_TYPE_DEVICE)
            ob_route_device(route, location->id);
    }
}

static ob_session *choose(const ob_route *route)
{
    const ob_context *current = route->thread->current;
    return route->session != NULL ? route->session : current != NULL ? current->session : ob_devices->session;
}

void ob_route_function(ob_route *route, const void *handle)
{
    if (ob_likely(ob_session_of(handle) == choose(route)))
        return;
    ob_lock();
    bool is_kernel = ob_record_find(OB_HANDLE_CUkernel, handle) != NULL;
    ob_unlock();
    if (!is_kernel)
        ob_route_to(route, ob_session_of(handle));
}

CUresult ob_route_open(ob_route *route, const char *function)
{
    route->session = choose(route);
    route->before = ob_visit_begin(route->thread, route->session);
    return route->is_mixed ? ob_unsupported_between_servers(function) : route->session->ended;
}

CUresult ob_route_library_copy(ob_thread *thread, CUlibrary *handle)
{
    ob_lock();
    CUresult result = ob_library_copy_here(thread, handle);
    ob_unlock();
    return result;
}

CUresult ob_route_kernel_copy(ob_thread *thread, CUkernel *handle)
{
    if (ob_likely(ob_session_of(*handle) == thread->session))
        return CUDA_SUCCESS;
    ob_lock();
    CUresult result = ob_kernel_copy_here(thread, handle);
    ob_unlock();
    return result;
}

CUresult ob_answer_no(int *answer)
{
    if (answer == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    *answer = 0;
    return CUDA_SUCCESS;
}
