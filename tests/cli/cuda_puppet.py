"""A CUDA program that a test steers: each line of its input is an expression, whose value it prints as JSON."""

import ctypes
import json
import struct
import sys
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

MIB = 1 << 20
GIB = 1 << 30
DEVICE, HOST_NUMA = 1, 3
cuda = ctypes.CDLL("libcuda.so.1")
state = {}


class CudaError(Exception):
    pass


def call(name, *arguments):
    """Plain numbers are passed as 64 bits."""
    if code := getattr(cuda, name)(*(c_uint64(each) if isinstance(each, int) else each for each in arguments)):
        raise CudaError(code)


def make(name, *arguments):
    """For a function whose first parameter is its 64-bit result."""
    made = c_uint64()
    call(name, byref(made), *arguments)
    return made.value


def start(device=0):
    call("cuInit", 0)
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", device))
    state["stream"] = make("cuStreamCreate", 1)


def info():
    free, total = c_size_t(), c_size_t()
    call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value, total.value


def uuids():
    call("cuInit", 0)
    found = [ctypes.create_string_buffer(16) for _ in range(make("cuDeviceGetCount"))]
    for device, uuid in enumerate(found):
        call("cuDeviceGetUuid_v2", uuid, device)
    return [uuid.raw.hex() for uuid in found]


def alloc(size):
    return make("cuMemAlloc_v2", size)


def fill(address, size, word):
    call("cuMemsetD32_v2", address, word, size // 4)
    call("cuCtxSynchronize")


def read(address):
    word = c_uint()
    call("cuMemcpyDtoH_v2", byref(word), address, 4)
    return word.value


def stall():
    """Leaves work outstanding until `release`, with no event or synchronize that would give it away."""
    state["flag"] = alloc(4)
    fill(state["flag"], 4, 0)
    call("cuStreamWaitValue32_v2", state["stream"], state["flag"], 1, 0)


def release():
    call("cuStreamWriteValue32_v2", make("cuStreamCreate", 1), state["flag"], 1, 0)
    call("cuCtxSynchronize")


# ---- Each way to take GPU memory yields once it holds `size` bytes, and then gives them back. ----


def plain(size):
    address = alloc(size)
    yield
    call("cuMemFree_v2", address)


def pitched(size):
    address = make("cuMemAllocPitch_v2", byref(c_size_t()), MIB - 100, size // MIB, 4)
    yield
    call("cuMemFree_v2", address)


def asynchronous(size):
    address = make("cuMemAllocAsync", size, state["stream"])
    yield
    call("cuMemFreeAsync", address, state["stream"])


def pool_properties(handle_types=0, location=DEVICE):
    return struct.pack("<4i72x", 1, handle_types, location, 0)


def destroyed_pool(size):
    pool = make("cuMemPoolCreate", pool_properties())
    address = make("cuMemAllocFromPoolAsync", size, pool, state["stream"])
    call("cuMemPoolDestroy", pool)
    yield
    call("cuMemFreeAsync", address, state["stream"])


def mapped_and_released(size, handle_types=0, location=DEVICE, compression=0):
    handle = make("cuMemCreate", size, struct.pack("<4i8xB7x", 1, handle_types, location, 0, compression), 0)
    address = make("cuMemAddressReserve", size, 0, 0, 0)
    call("cuMemMap", address, size, 0, handle, 0)
    call("cuMemRelease", handle)
    yield
    call("cuMemUnmap", address, size)


def array(size):
    handle = make("cuArrayCreate_v2", struct.pack("<2Q2I", 8192, size // 8192 // 16, 0x20, 4))
    yield
    call("cuArrayDestroy", handle)


def array_3d(size):
    handle = make("cuArray3DCreate_v2", struct.pack("<3Q3I4x", 1024, 1024, size // MIB // 4, 0x20, 1, 0))
    yield
    call("cuArrayDestroy", handle)


def mipmaps(size):
    shape = struct.pack("<3Q3I4x", 8192, size * 3 // 4 // 8192 // 16, 0, 0x20, 4, 0)
    handle = make("cuMipmappedArrayCreate", shape, 8)
    yield
    call("cuMipmappedArrayDestroy", handle)


def graph(size):
    """In two nodes, each of which would fit."""
    whole = make("cuGraphCreate", 0)
    for _ in range(2):
        node = ctypes.create_string_buffer(pool_properties() + struct.pack("<4Q", 0, 0, size // 2, 0))
        make("cuGraphAddMemAllocNode", whole, None, 0, node)
    instance = make("cuGraphInstantiateWithFlags", whole, 0)
    yield
    call("cuGraphExecDestroy", instance)


def heap(size):
    call("cuCtxSetLimit", 2, size + 8 * MIB)
    yield
    call("cuCtxSetLimit", 2, 8 * MIB)


def stack(size):
    threads = make("cuDeviceGetAttribute", 16, 0) * make("cuDeviceGetAttribute", 39, 0)
    call("cuCtxSetLimit", 0, 1024 + size // threads)
    yield
    call("cuCtxSetLimit", 0, 1024)


def exportable(size):
    """As PyTorch's expandable segments are."""
    return mapped_and_released(size, handle_types=1)


def from_pool(size, pool):
    address = make("cuMemAllocFromPoolAsync", size, pool, state["stream"])
    yield
    call("cuMemFreeAsync", address, state["stream"])


def exportable_pool(size):
    return from_pool(size, make("cuMemPoolCreate", pool_properties(handle_types=1)))


# ---- The same for the server's host memory. ----


def managed(size):
    address = make("cuMemAllocManaged", size, 1)
    yield
    call("cuMemFree_v2", address)


def pinned_and_mapped(size):
    address = make("cuMemHostAlloc", size, 2)
    try:
        make("cuMemHostGetDevicePointer_v2", address, 0)
        yield
    finally:
        call("cuMemFreeHost", address)


def host_mapped(size):
    return mapped_and_released(size, location=HOST_NUMA)


def host_pool(size):
    return from_pool(size, make("cuMemPoolCreate", pool_properties(location=HOST_NUMA)))


def default_host_pool(size):
    return from_pool(size, make("cuMemGetDefaultMemPool", struct.pack("<2i", HOST_NUMA, 0), 1))


# ---- Other things that a checkpoint must bring back. ----


def interprocess_event(_):
    event = make("cuEventCreate", 6)
    call("cuEventRecord", event, state["stream"])
    yield
    call("cuEventSynchronize", event)


def green_context(_):
    whole = ctypes.create_string_buffer(256)
    call("cuDeviceGetDevResource", 0, whole, 1)
    green = make("cuGreenCtxCreate", make("cuDevResourceGenerateDesc", whole, 1), 0, 1)
    stream = make("cuGreenCtxStreamCreate", green, 1, 0)
    yield
    call("cuStreamSynchronize", stream)


def compressible(size):
    return mapped_and_released(size, compression=1)


def hold(way, size):
    next(started := way(size))
    state["held"] = started


def give_back():
    next(state.pop("held"), None)
    call("cuCtxSynchronize")


def nvml_view():
    nvml, count, gpus = ctypes.CDLL("libnvidia-ml.so.1"), c_int(), []
    assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetCount_v2(byref(count)) == 0
    for place in range(count.value):
        gpu, index, uuid = c_void_p(), c_int(), ctypes.create_string_buffer(96)
        memory = (c_uint64 * 5)(40 | 2 << 24)
        assert nvml.nvmlDeviceGetHandleByIndex_v2(place, byref(gpu)) == nvml.nvmlDeviceGetUUID(gpu, uuid, 96) == 0
        assert nvml.nvmlDeviceGetIndex(gpu, byref(index)) == nvml.nvmlDeviceGetMemoryInfo_v2(gpu, memory) == 0
        name = uuid.value.decode()[4:].replace("-", "")
        gpus.append({"index": index.value, "uuid": name, "total": memory[1], "free": memory[3], "used": memory[4]})
    return gpus


def nvml_codes(index, uuid):
    """What NVML says when asked for one GPU in three ways."""
    nvml, gpu = ctypes.CDLL("libnvidia-ml.so.1"), c_void_p()
    by_index = nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(gpu))
    by_uuid = nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), byref(gpu))
    near, count = (c_void_p * 8)(), c_int(8)
    assert nvml.nvmlSystemGetTopologyGpuSet(0, byref(count), near) == 0
    return by_index, by_uuid, count.value


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            print(json.dumps(eval(line)), flush=True)
        except CudaError as error:
            print(json.dumps({"error": error.args[0]}), flush=True)
