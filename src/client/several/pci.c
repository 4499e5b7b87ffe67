/* Like machines have like PCI ids, so each server's are moved apart: see job/servers.h. */
#include "client/several/route.h"
#include "generated/client_calls.h"
#include "generated/client_routes.h"

CUresult ob_routed_cuDeviceGetPCIBusId(ob_thread *thread, char *pciBusId, int len, CUdevice dev)
{
    ob_route route = {.thread = thread};
    ob_route_device(&route, dev);
    CUresult result = ob_route_open(&route, "cuDeviceGetPCIBusId");
    ob_lock();
    if (result == CUDA_SUCCESS)
        result = ob_cuDeviceGetPCIBusId(thread, pciBusId, len, dev);
    ob_unlock();
    if (result == CUDA_SUCCESS && len > 0)
        ob_servers_move_pci_id(pciBusId, (size_t)len, pciBusId, route.session->number);
    return ob_visit_end(thread, route.before, result);
}

CUresult ob_routed_cuDeviceGetByPCIBusId(ob_thread *thread, CUdevice *dev, const char *pciBusId)
{
    if (dev == NULL || pciBusId == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult first = CUDA_ERROR_INVALID_DEVICE;
    OB_EACH_SESSION (session) {
        char own[64];
        CUdevice device;
        ob_servers_move_pci_id(own, sizeof own, pciBusId, session->number);
        ob_visit before = ob_visit_begin(thread, session);
        ob_lock();
        CUresult result = ob_visit_end(thread, before, ob_cuDeviceGetByPCIBusId(thread, &device, own));
        ob_unlock();
        if (result == CUDA_SUCCESS && device >= 0) {
            *dev = device;
            return CUDA_SUCCESS;
        }
        if (session == ob_sessions && result != CUDA_SUCCESS)
            first = result;
    }
    return first;
}
