#include "client/nvml/several.h"

#include <string.h>

#include "base/log.h"
#include "client/nvml/call.h"
#include "client/nvml/session.h"
#include "job/gpus.h"
#include "nvml_functions.h"

enum { TAG_SHIFT = 56 };

#define TAG_MASK (UINT64_MAX << TAG_SHIFT)

static uint64_t token_at(const void *at)
{
    uint64_t token;
    memcpy(&token, at, sizeof token);
    return token;
}

static void set_tag(uint8_t *at, size_t server)
{
    uint64_t token = token_at(at) != 0 ? (token_at(at) & ~TAG_MASK) | (uint64_t)server << TAG_SHIFT : 0;
    memcpy(at, &token, sizeof token);
}

static nvmlReturn_t refuse_mix(const ob_nvml_function *function)
{
    static bool said[OB_NVML_FUNCTION_COUNT];
    if (!said[function - ob_nvml_functions])
        ob_log("%s is not supported between the GPUs of two servers", function->name);
    said[function - ob_nvml_functions] = true;
    return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t ob_nvml_untag_handles(const ob_nvml_function *function, const ob_nvml_bytes *parts, size_t *server)
{
    bool is_named = false;
    for (const ob_nvml_field *field = function->fields; field < function->fields + function->field_count; field++) {
        uint8_t *at;
        bool is_input = field->role == OB_NVML_HANDLE_IN || field->role == OB_NVML_HANDLE_FREED;
        for (size_t i = 0; is_input && (at = ob_nvml_field_at(parts, field, i)) != NULL; i++) {
            size_t tag = token_at(at) >> TAG_SHIFT;
            if (token_at(at) == 0 || tag >= ob_nvml_server_count()) /* for the worker to refuse */
                continue;
            if (is_named && tag != *server)
                return refuse_mix(function);
            is_named = true;
            *server = tag;
            set_tag(at, 0);
        }
    }
    return NVML_SUCCESS;
}

void ob_nvml_tag_handles(const ob_nvml_function *function, const ob_nvml_bytes *parts, size_t server)
{
    for (size_t f = 0; server > 0 && f < function->field_count; f++) {
        const ob_nvml_field *field = &function->fields[f];
        uint8_t *at;
        for (size_t i = 0; field->role == OB_NVML_HANDLE_OUT && (at = ob_nvml_field_at(parts, field, i)) != NULL; i++)
            set_tag(at, server);
    }
}

/* Asks the servers before `end`, and none past the one that has GPU `wanted`: a later server may have been lost. */
static nvmlReturn_t count_gpus(size_t end, size_t counter, unsigned wanted, ob_gpu_counts *counts)
{
    *counts = (ob_gpu_counts){0};
    nvmlReturn_t result = NVML_SUCCESS;
    for (size_t server = 0; result == NVML_SUCCESS && server < end && ob_gpus_before(counts, server) <= wanted;
         server++)
        result = ob_nvml_call_on(&(size_t){server}, counter, (void *[]){&counts->of[server]});
    return result;
}

static nvmlReturn_t add_counts(size_t end, size_t counter, unsigned *total)
{
    ob_gpu_counts counts;
    nvmlReturn_t result = count_gpus(end, counter, UINT_MAX, &counts);
    *total += ob_gpus_before(&counts, end);
    return result;
}

static nvmlReturn_t find_by_index(size_t servers, size_t index, unsigned wanted, nvmlDevice_t *device)
{
    ob_gpu_counts counts;
    nvmlReturn_t result = count_gpus(servers - 1, OB_nvmlDeviceGetCount_v2, wanted, &counts);
    ob_gpu_place place = ob_gpus_place(&counts, servers, wanted);
    return result == NVML_SUCCESS ? ob_nvml_call_on(&place.server, index, (void *[]){&place.index, device}) : result;
}

static nvmlReturn_t search(size_t servers, size_t index, void *const *parameters, bool by_pci_id)
{
    nvmlReturn_t result = NVML_ERROR_NOT_FOUND;
    for (size_t server = 0; result == NVML_ERROR_NOT_FOUND && server < servers; server++) {
        char own[2 * NVML_DEVICE_PCI_BUS_ID_BUFFER_SIZE];
        bool moves = by_pci_id && parameters[0] != NULL && server > 0;
        if (moves)
            ob_servers_move_pci_id(own, sizeof own, parameters[0], server);
        result = ob_nvml_call_on(&(size_t){server}, index, (void *[]){moves ? own : parameters[0], parameters[1]});
    }
    return result;
}

static void move_pci_id(char *id, size_t capacity, size_t server)
{
    if (id[0] != '\0' && memchr(id, '\0', capacity) != NULL)
        ob_servers_move_pci_id(id, capacity, id, server);
}

/* The older forms of the calls fill a struct that ends before the second id. */
static void move_pci(nvmlPciInfo_t *pci, size_t server, bool is_whole)
{
    pci->domain = ob_servers_move_pci_domain(pci->domain, server);
    move_pci_id(pci->busIdLegacy, sizeof pci->busIdLegacy, server);
    if (is_whole)
        move_pci_id(pci->busId, sizeof pci->busId, server);
}

/* Changes what a successful call returned in its own server's terms. */
static nvmlReturn_t join_answer(size_t server, size_t index, void *const *parameters)
{
    if (index == OB_nvmlDeviceGetIndex)
        return add_counts(server, OB_nvmlDeviceGetCount_v2, parameters[1]);
    if (index == OB_nvmlDeviceGetPciInfo || index == OB_nvmlDeviceGetPciInfo_v2 || index == OB_nvmlDeviceGetPciInfo_v3)
        move_pci(parameters[1], server, index == OB_nvmlDeviceGetPciInfo_v3);
    if (index == OB_nvmlDeviceGetNvLinkRemotePciInfo || index == OB_nvmlDeviceGetNvLinkRemotePciInfo_v2)
        move_pci(parameters[2], server, index == OB_nvmlDeviceGetNvLinkRemotePciInfo_v2);
    if (index == OB_nvmlDeviceGetPciInfoExt) {
        nvmlPciInfoExt_t *pci = parameters[1];
        pci->domain = ob_servers_move_pci_domain(pci->domain, server);
        move_pci_id(pci->busId, sizeof pci->busId, server);
    }
    return NVML_SUCCESS;
}

static bool are_apart(size_t servers, void *const *devices)
{
    uint64_t one = token_at(devices[0]), other = token_at(devices[1]);
    return one != 0 && other != 0 && one >> TAG_SHIFT != other >> TAG_SHIFT &&
           ob_max(one, other) >> TAG_SHIFT < servers;
}

static nvmlReturn_t give(unsigned *answer, unsigned value)
{
    if (answer == NULL)
        return NVML_ERROR_INVALID_ARGUMENT;
    *answer = value;
    return NVML_SUCCESS;
}

nvmlReturn_t ob_nvml_call_several(size_t servers, size_t index, void *const *parameters)
{
    unsigned total = 0;
    nvmlReturn_t result;
    switch (index) {
    case OB_nvmlDeviceGetCount:
    case OB_nvmlDeviceGetCount_v2:
        result = add_counts(servers, index, &total);
        return result == NVML_SUCCESS ? give(parameters[0], total) : result;
    case OB_nvmlDeviceGetHandleByIndex:
    case OB_nvmlDeviceGetHandleByIndex_v2:
        return find_by_index(servers, index, *(unsigned *)parameters[0], parameters[1]);
    case OB_nvmlDeviceGetHandleByPciBusId:
    case OB_nvmlDeviceGetHandleByPciBusId_v2:
        return search(servers, index, parameters, true);
    case OB_nvmlDeviceGetHandleBySerial:
    case OB_nvmlDeviceGetHandleByUUID:
    case OB_nvmlDeviceGetHandleByUUIDV:
        return search(servers, index, parameters, false);
    case OB_nvmlDeviceGetP2PStatus:
        if (are_apart(servers, parameters))
            return give(parameters[3], NVML_P2P_STATUS_NOT_SUPPORTED);
        break;
    case OB_nvmlDeviceGetTopologyCommonAncestor:
        if (are_apart(servers, parameters))
            return give(parameters[2], NVML_TOPOLOGY_SYSTEM);
        break;
    case OB_nvmlDeviceOnSameBoard:
        if (are_apart(servers, parameters))
            return give(parameters[2], false);
        break;
    default:
        break;
    }
    size_t server = 0;
    result = ob_nvml_call_on(&server, index, parameters);
    return result == NVML_SUCCESS && server > 0 ? join_answer(server, index, parameters) : result;
}
