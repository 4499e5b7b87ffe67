#include "client/nvml/pids.h"

#include <stdlib.h>
#include <string.h>

#include "client/nvml/session.h"
#include "nvml_functions.h"
#include "protocol/process_ids.h"

typedef struct pid_place {
    size_t function, at;
} pid_place;

/* The parameter that is a pid. */
static const pid_place asked[] = {
    {OB_nvmlDeviceGetAccountingStats, 1},
    {OB_nvmlSystemGetProcessName, 0},
    {OB_nvmlVgpuInstanceGetAccountingStats, 1},
};

/* The pid's offset in each element of the function's one array. */
static const pid_place listed[] = {
    {OB_nvmlDeviceGetAccountingPids, 0},
    {OB_nvmlDeviceGetComputeRunningProcesses, offsetof(nvmlProcessInfo_v1_t, pid)},
    {OB_nvmlDeviceGetComputeRunningProcesses_v2, offsetof(nvmlProcessInfo_v2_t, pid)},
    {OB_nvmlDeviceGetComputeRunningProcesses_v3, offsetof(nvmlProcessInfo_t, pid)},
    {OB_nvmlDeviceGetEncoderSessions, offsetof(nvmlEncoderSessionInfo_t, pid)},
    {OB_nvmlDeviceGetFBCSessions, offsetof(nvmlFBCSessionInfo_t, pid)},
    {OB_nvmlDeviceGetGraphicsRunningProcesses, offsetof(nvmlProcessInfo_v1_t, pid)},
    {OB_nvmlDeviceGetGraphicsRunningProcesses_v2, offsetof(nvmlProcessInfo_v2_t, pid)},
    {OB_nvmlDeviceGetGraphicsRunningProcesses_v3, offsetof(nvmlProcessInfo_t, pid)},
    {OB_nvmlDeviceGetMPSComputeRunningProcesses, offsetof(nvmlProcessInfo_v1_t, pid)},
    {OB_nvmlDeviceGetMPSComputeRunningProcesses_v2, offsetof(nvmlProcessInfo_v2_t, pid)},
    {OB_nvmlDeviceGetMPSComputeRunningProcesses_v3, offsetof(nvmlProcessInfo_t, pid)},
    {OB_nvmlDeviceGetProcessUtilization, offsetof(nvmlProcessUtilizationSample_t, pid)},
    {OB_nvmlDeviceGetProcessesUtilizationInfo, offsetof(nvmlProcessUtilizationInfo_v1_t, pid)},
    {OB_nvmlDeviceGetRunningProcessDetailList, offsetof(nvmlProcessDetail_v1_t, pid)},
    {OB_nvmlDeviceGetVgpuProcessUtilization, offsetof(nvmlVgpuProcessUtilizationSample_t, pid)},
    {OB_nvmlDeviceGetVgpuProcessesUtilizationInfo, offsetof(nvmlVgpuProcessUtilizationInfo_v1_t, pid)},
    {OB_nvmlVgpuInstanceGetAccountingPids, 0},
    {OB_nvmlVgpuInstanceGetEncoderSessions, offsetof(nvmlEncoderSessionInfo_t, pid)},
    {OB_nvmlVgpuInstanceGetFBCSessions, offsetof(nvmlFBCSessionInfo_t, pid)},
};

static const pid_place *find(const pid_place *places, size_t count, size_t function)
{
    for (size_t i = 0; i < count; i++) {
        if (places[i].function == function)
            return &places[i];
    }
    return NULL;
}

static nvmlReturn_t list_sessions(size_t index, ob_nvml_message *reply)
{
    ob_nvml_message request = ob_pids_request(&(uint64_t){0});
    return ob_nvml_exchange(index, &request, reply);
}

nvmlReturn_t ob_nvml_translate_asked_pid(size_t index, const ob_nvml_bytes *request, size_t server)
{
    const pid_place *place = find(asked, OB_COUNT(asked), index);
    if (place == NULL)
        return NVML_SUCCESS;
    uint32_t pid;
    memcpy(&pid, request[place->at].data, sizeof pid);
    ob_nvml_message sessions = {0};
    nvmlReturn_t result = pid < OB_SERVER_PID_STEP ? list_sessions(index, &sessions) : NVML_SUCCESS;
    if (result != NVML_SUCCESS)
        return result;
    pid = ob_pid_for_server(sessions.parts[0], server, pid);
    free(sessions.storage);
    if (pid == 0) /* NVML judges the other arguments first, so ask it about a pid that no process can have */
        pid = OB_SERVER_PID_STEP;
    memcpy(request[place->at].data, &pid, sizeof pid);
    return NVML_SUCCESS;
}

nvmlReturn_t ob_nvml_translate_listed_pids(size_t index, const ob_nvml_bytes *reply, size_t server)
{
    const pid_place *place = find(listed, OB_COUNT(listed), index);
    if (place == NULL)
        return NVML_SUCCESS;
    const ob_nvml_slot *slots = ob_nvml_functions[index].slots;
    size_t array = 0;
    while (slots[array].shape != OB_NVML_ARRAY)
        array++;
    ob_nvml_message sessions = {0};
    nvmlReturn_t result = reply[array].size > 0 ? list_sessions(index, &sessions) : NVML_SUCCESS;
    if (result != NVML_SUCCESS)
        return result;
    for (size_t at = place->at; at + sizeof(uint32_t) <= reply[array].size; at += slots[array].size) {
        uint32_t pid;
        memcpy(&pid, reply[array].data + at, sizeof pid);
        pid = ob_pid_for_client(sessions.parts[0], server, pid);
        memcpy(reply[array].data + at, &pid, sizeof pid);
    }
    free(sessions.storage);
    return NVML_SUCCESS;
}
