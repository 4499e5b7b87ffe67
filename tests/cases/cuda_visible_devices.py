# CUDA_VISIBLE_DEVICES, as it stands at cuInit, selects devices by index, UUID or UUID prefix;
# the list stops at the first invalid entry, and an empty selection gives CUDA_ERROR_NO_DEVICE.
import ctypes
import os
import subprocess
import sys
import uuid

cuda = ctypes.CDLL("libcuda.so.1")


def visible():
    code = cuda.cuInit(0)
    if code:
        return [f"error-{code}"]
    count, device, raw, names = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16), []
    if cuda.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit("FAIL: cuDeviceGetCount")
    for index in range(count.value):
        if cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid_v2(raw, device):
            sys.exit(f"FAIL: device {index} has no UUID")
        names.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return names


if len(sys.argv) == 3 and sys.argv[1] == "--probe":
    os.environ["CUDA_VISIBLE_DEVICES"] = sys.argv[2]
    print(*visible())
    sys.exit(0)

first = visible()[0]
if not first.startswith("GPU-"):
    sys.exit(f"FAIL: no device to begin with: {first}")
expected = {
    "": "error-100",
    "-1": "error-100",
    "99": "error-100",
    "0": "GPU-",
    "0,-1,1": "GPU-",
    first: first,
    first[:12]: first,
}
probes = {
    value: subprocess.Popen([sys.executable, __file__, "--probe", value], stdout=subprocess.PIPE, text=True)
    for value in expected
}
answers = {value: probe.communicate()[0].split() for value, probe in probes.items()}
for value, got in answers.items():
    if probes[value].returncode or len(got) != 1 or not got[0].startswith(expected[value]):
        sys.exit(f"FAIL: {value!r} gave {got} (status {probes[value].returncode}), expected one {expected[value]!r}")
print("ok")
