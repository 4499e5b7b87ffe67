"""Prints, as JSON, what NVML says of a GPU's processes. The arguments are its index, and more pids to ask about."""

import json
import struct
import sys
from ctypes import CDLL, addressof, byref, c_uint, c_void_p, create_string_buffer

ROOM = 256
nvml, gpu = CDLL("libnvidia-ml.so.1"), c_void_p()


def listed(function: str, element: str) -> list[tuple[int, ...]]:
    count, array = c_uint(ROOM), create_string_buffer(ROOM * struct.calcsize(element))
    if getattr(nvml, function)(gpu, byref(count), array) != 0:
        return []
    return list(struct.iter_unpack(element, array.raw))[: count.value]


def sampled() -> list[tuple[int, ...]]:
    """Time stamps and pids."""
    element = "<QI28x"
    array = create_string_buffer(ROOM * struct.calcsize(element))
    info = create_string_buffer(struct.pack("<2I2Q", 24 | 1 << 24, ROOM, 0, addressof(array)))
    if nvml.nvmlDeviceGetProcessesUtilizationInfo(gpu, info) != 0:
        return []
    return list(struct.iter_unpack(element, array.raw))[: struct.unpack_from("<I", info, 4)[0]]


def describe(pid: int) -> dict[str, object]:
    """Each value, or else NVML's error, negated."""
    name, stats = create_string_buffer(4096), create_string_buffer(56)
    return {
        "name": -nvml.nvmlSystemGetProcessName(pid, name, len(name)) or name.value.decode(),
        "start": -nvml.nvmlDeviceGetAccountingStats(gpu, pid, stats) or struct.unpack_from("<Q", stats, 24)[0],
    }


assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(int(sys.argv[1]), byref(gpu)) == 0
running = [pid for pid, _ in listed("nvmlDeviceGetComputeRunningProcesses_v3", "<I4xQ8x")]
accounted = [pid for (pid,) in listed("nvmlDeviceGetAccountingPids", "<I")]
described = {pid: describe(pid) for pid in [*running, *map(int, sys.argv[2:])]}
print(json.dumps({"running": running, "accounted": accounted, "sampled": sampled(), "described": described}))
