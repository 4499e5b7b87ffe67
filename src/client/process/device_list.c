#include "client/process/device_list.h"

#include <stdlib.h>

#include "base/log.h"
#include "client/model/context.h"
#include "client/model/device.h"
#include "job/gpus.h"

enum { MOST_OFFERED = OB_MAX_SERVERS * OB_MAX_DEVICES };

static CUresult select_visible(const ob_gpu_name *names, int total, int *selected, int *count)
{
    const char *visible = ob_session_count > 1 ? getenv("CUDA_VISIBLE_DEVICES") : NULL;
    if (visible == NULL && total > OB_MAX_DEVICES) {
        ob_log("the servers have %d GPUs; select at most %d with CUDA_VISIBLE_DEVICES", total, OB_MAX_DEVICES);
        return CUDA_ERROR_INVALID_DEVICE;
    }
    if (visible == NULL) {
        for (*count = 0; *count < total; ++*count)
            selected[*count] = *count;
        return CUDA_SUCCESS;
    }
    *count = (int)ob_gpus_select(names, (size_t)total, visible, selected, OB_MAX_DEVICES);
    bool is_selected[MOST_OFFERED] = {false};
    for (int i = 0; i < *count; is_selected[selected[i++]] = true) {
        if (is_selected[selected[i]]) {
            ob_log("CUDA_VISIBLE_DEVICES=%s names a GPU twice; change or unset it", visible);
            return CUDA_ERROR_INVALID_DEVICE;
        }
    }
    if (*count == 0)
        ob_log("CUDA_VISIBLE_DEVICES=%s selects none of the servers' %d GPUs; change or unset it", visible, total);
    return *count > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

static bool add(ob_device *device, const ob_offered_devices *offer, CUdevice on_wire)
{
    *device = (ob_device){.facts = offer->facts[on_wire],
                          .session = offer->session,
                          .on_wire = on_wire,
                          .primary = ob_context_new(offer->session),
                          .counting = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP};
    int *domain = &device->facts.attributes[CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID];
    *domain = (int)ob_servers_move_pci_domain((unsigned)*domain, offer->session->number);
    if (device->primary == NULL)
        return false;
    device->primary->is_primary = true;
    device->primary->facts.device = (CUdevice)(device - ob_devices);
    return true;
}

CUresult ob_device_list_make(const ob_offered_devices *offered)
{
    static ob_gpu_name names[MOST_OFFERED];
    ob_gpu_counts counts = {0};
    int selected[OB_MAX_DEVICES], total = 0, count;
    for (unsigned server = 0; server < ob_session_count; server++) {
        counts.of[server] = (unsigned)offered[server].count;
        for (int i = 0; i < offered[server].count; i++)
            names[total++] = ob_gpu_name_of(offered[server].facts[i].uuid.bytes, false);
    }
    CUresult result = select_visible(names, total, selected, &count);
    if (result != CUDA_SUCCESS || (ob_devices = calloc(ob_max((size_t)count, 1), sizeof *ob_devices)) == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_OUT_OF_MEMORY;
    for (int i = 0; i < count; i++) {
        ob_gpu_place place = ob_gpus_place(&counts, ob_session_count, (unsigned)selected[i]);
        if (!add(&ob_devices[i], &offered[place.server], (CUdevice)place.index))
            return CUDA_ERROR_OUT_OF_MEMORY;
    }
    ob_device_count = count;
    return CUDA_SUCCESS;
}
