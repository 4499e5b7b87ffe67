"""Calls every query of pynvml, and prints each one's error code or value as JSON.

Only functions that api/nvml/nvml.api does not refuse are looked up at all, so this cannot change a GPU's settings.
"""

import ctypes
import faulthandler
import inspect
import json
import re
import time
from pathlib import Path

import pynvml as nv

ANNOTATIONS = Path(__file__).parents[2] / "api/nvml/nvml.api"
QUERIES = set(re.findall(r"(?m)^(nvml\w+) +(?:query|custom)\b", ANNOTATIONS.read_text()))

# The queries that take a struct, and the names in pynvml of its type and its version.
STRUCTS = {
    "nvmlDeviceGetPciInfoExt": ("nvmlPciInfoExt_v1_t", "nvmlPciInfoExt_v1"),
    "nvmlDeviceGetClockOffsets": ("c_nvmlClockOffset_t", "nvmlClockOffset_v1"),
    "nvmlDeviceGetPowerMizerMode_v1": ("c_nvmlDevicePowerMizerModes_v1_t", None),
    "nvmlDeviceGetGpuFabricInfo": ("c_nvmlGpuFabricInfo_t", None),
    "nvmlDeviceGetGpuFabricInfoV": ("c_nvmlGpuFabricInfo_v3_t", "nvmlGpuFabricInfo_v3"),
    "nvmlDeviceGetSramEccErrorStatus": ("c_nvmlEccSramErrorStatus_v1_t", "nvmlEccSramErrorStatus_v1"),
    "nvmlDeviceGetCapabilities": ("c_nvmlDeviceCapabilities_v1_t", "nvmlDeviceCapabilities_v1"),
    "nvmlDeviceGetPlatformInfo": ("c_nvmlPlatformInfo_v2_t", "nvmlPlatformInfo_v2"),
    "nvmlDeviceGetNvlinkSupportedBwModes": ("c_nvmlNvlinkSupportedBwModes_v1_t", "nvmlNvlinkSupportedBwModes_v1"),
    "nvmlDeviceGetNvlinkBwMode": ("c_nvmlNvlinkGetBwMode_v1_t", "nvmlNvlinkGetBwMode_v1"),
    "nvmlDeviceGetNvLinkInfo": ("c_nvmlNvLinkInfo_v2_t", "nvmlNvLinkInfo_v2"),
    "nvmlSystemGetConfComputeSettings": ("c_nvmlSystemConfComputeSettings_v1_t", "nvmlSystemConfComputeSettings_v1"),
    "nvmlDeviceGetSramUniqueUncorrectedEccErrorCounts": (
        "c_nvmlEccSramUniqueUncorrectedErrorCounts_v1_t",
        "nvmlEccSramUniqueUncorrectedErrorCounts_v1",
    ),
    "nvmlDeviceWorkloadPowerProfileGetProfilesInfo": (
        "c_nvmlWorkloadPowerProfileProfilesInfo_v1_t",
        "nvmlWorkloadPowerProfileProfilesInfo_v1",
    ),
    "nvmlDeviceWorkloadPowerProfileGetCurrentProfiles": (
        "c_nvmlWorkloadPowerProfileCurrentProfiles_v1_t",
        "nvmlWorkloadPowerProfileCurrentProfiles_v1",
    ),
}
# Parameters that need an object which a plain GPU does not have, or which a function below supplies.
UNAVAILABLE = re.compile(r"unit|gpuInstance$|computeInstance$|gpmSample|metricsGet|eventSet|setHandle|vgpuMetadata")


class NotAQuery(Exception):
    pass


def guard_lookups():
    look_up = nv._nvmlGetFunctionPointer

    def guarded(name):
        if name not in QUERIES:
            raise NotAQuery(name)
        return look_up(name)

    nv._nvmlGetFunctionPointer = guarded


def plain(value):
    if isinstance(value, nv.c_nvmlDevice_t):
        return f"device {nv.nvmlDeviceGetIndex(value)}" if value else None
    if isinstance(value, (ctypes.Structure, ctypes.Union)):
        return {name: plain(object.__getattribute__(value, name)) for name, *_ in value._fields_}
    if isinstance(value, nv.nvmlFriendlyObject):
        return {name: plain(member) for name, member in vars(value).items()}
    if isinstance(value, (list, tuple, ctypes.Array)):
        return [plain(member) for member in value]
    if isinstance(value, ctypes._Pointer):
        return bool(value)
    if isinstance(value, ctypes._SimpleCData):
        return plain(value.value)
    if isinstance(value, (bytes, float)):
        return repr(value)
    return value if isinstance(value, (int, str, type(None))) else type(value).__name__


def outcome(function, *arguments):
    try:
        return {"code": 0, "value": plain(function(*arguments))}
    except nv.NVMLError as error:
        return {"code": error.value, "value": None}
    except NotAQuery:
        return None
    except Exception as error:
        return {"code": type(error).__name__, "value": str(error)[:80]}  # pynvml's own trouble, the same on both sides


def fill_struct(name, *handles):
    struct_type, version = STRUCTS[name]
    struct = getattr(nv, struct_type)()
    if version:
        struct.version = getattr(nv, version)
    nv._nvmlCheckReturn(nv._nvmlGetFunctionPointer(name)(*handles, ctypes.byref(struct)))
    return struct


def placements(device):
    array, count = (nv.c_nvmlGpuInstancePlacement_t * 64)(), ctypes.c_uint()
    nv.nvmlDeviceGetGpuInstancePossiblePlacements(device, 19, array, ctypes.byref(count))
    return array[: count.value]


def gpu_instances(device):
    array, count = (nv.c_nvmlGpuInstance_t * 64)(), ctypes.c_uint()
    nv.nvmlDeviceGetGpuInstances(device, 19, array, ctypes.byref(count))
    return [nv.nvmlGpuInstanceGetInfo(instance) for instance in array[: count.value]]


def field_values(device):
    return [(field.fieldId, field.nvmlReturn) for field in nv.nvmlDeviceGetFieldValues(device, list(range(1, 160)))]


def event_set(device):
    events = nv.nvmlEventSetCreate()
    try:
        nv.nvmlDeviceRegisterEvents(device, nv.nvmlEventTypeXidCriticalError, events)
        return nv.nvmlEventSetWait_v2(events, 60)
    finally:
        nv.nvmlEventSetFree(events)


def gpm_metrics(device):
    get = nv.c_nvmlGpmMetricsGet_t(version=nv.NVML_GPM_METRICS_GET_VERSION, numMetrics=2)
    get.sample1, get.sample2 = nv.nvmlGpmSampleAlloc(), nv.nvmlGpmSampleAlloc()
    get.metrics[0].metricId, get.metrics[1].metricId = 1, 2
    nv.nvmlGpmSampleGet(device, get.sample1)
    time.sleep(0.15)
    nv.nvmlGpmSampleGet(device, get.sample2)
    nv.nvmlGpmMetricsGet(get)
    nv.nvmlGpmSampleFree(get.sample1)
    nv.nvmlGpmSampleFree(get.sample2)
    return [(metric.nvmlReturn, metric.metricInfo) for metric in get.metrics[:2]]


def main():
    faulthandler.enable()
    guard_lookups()
    results = {"before init": outcome(lambda: nv._LoadNvmlLibrary() or nv.nvmlDeviceGetCount())}
    nv.nvmlInit()
    device = nv.nvmlDeviceGetHandleByIndex(0)

    def known(name, default):
        return (outcome(getattr(nv, name), device) or {})["value"] or default

    pci = known("nvmlDeviceGetPciInfo", None) and nv.nvmlDeviceGetPciInfo(device)
    arguments = {
        **dict.fromkeys(("handle", "device", "handle1", "handle2", "device1", "device2", "migDevice"), device),
        "uuid": known("nvmlDeviceGetUUID", ""),
        "serial": known("nvmlDeviceGetSerial", ""),
        "memoryClockMHz": known("nvmlDeviceGetSupportedMemoryClocks", [0])[0],
        "pciBusId": pci.busId if pci else "",
        "pciInfo": pci,
        "version": nv.nvmlProcessDetailList_v1,
        "c_nonce": [0] * 32,
        "nodeSetSize": 4,
        "cpuSetSize": 4,
        "pid": 1,
    }
    special = {
        "nvmlDeviceGetGpuInstancePossiblePlacements": placements,
        "nvmlDeviceGetGpuInstances": gpu_instances,
        "nvmlDeviceGetFieldValues": field_values,
        "nvmlEventSetWait": event_set,
        "nvmlGpmMetricsGet": gpm_metrics,
        "nvmlDeviceGetMemoryInfo_v2": lambda device: nv.nvmlDeviceGetMemoryInfo(device, nv.nvmlMemory_v2),
        "nvmlDeviceGetHandleByUUIDV": lambda _: nv.nvmlDeviceGetHandleByUUIDV(arguments["uuid"], 1),
        "nvmlErrorString": lambda _: [error_string(code) for code in (*range(32), 999)],
    }
    error_string = nv._nvmlGetFunctionPointer("nvmlErrorString")
    error_string.restype = ctypes.c_char_p
    for name, function in special.items():
        results[name] = outcome(function, device)
    for name in STRUCTS:
        results[name] = outcome(fill_struct, name, *([device] if "Device" in name else []))
    for name, function in inspect.getmembers(nv, inspect.isfunction):
        if name in results or not re.match(r"nvml(?!GpuInstance)\w*(Get|Query|IsMig|OnSameBoard)", name):
            continue
        needed = [each.name for each in inspect.signature(function).parameters.values() if each.default is each.empty]
        if not any(UNAVAILABLE.match(parameter) for parameter in needed):
            for turn in ("", "again: "):  # The second answer may come from the client's cache.
                results[turn + name] = outcome(function, *(arguments.get(parameter, 0) for parameter in needed))

    nv.nvmlShutdown()
    results["after shutdown"] = outcome(nv.nvmlDeviceGetName, device)
    nv.nvmlInit()
    results["old handle after a new init"] = outcome(nv.nvmlDeviceGetName, device)
    print(json.dumps({name: result for name, result in results.items() if result}))


if __name__ == "__main__":
    main()
