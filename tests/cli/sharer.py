"""Shares in every way that CUDA has. `export SOCKET [fabric]` hands its handles to each process that connects there;
`import SOCKET [fabric]` tries them, and prints each way's result as JSON."""

import ctypes
import json
import socket
import struct
import sys
from ctypes import byref, c_int, c_uint64

from cuda_puppet import MIB, CudaError, alloc, call, fill, make, read, start

DESCRIPTOR, FABRIC = 1, 8
INTERPROCESS_EVENT = 6
WORD = 0x5EC2E7


class Handle(ctypes.Structure):
    _fields_ = [("words", c_uint64 * 8)]


def export(path: str, has_fabric: bool) -> None:
    handles, pool_file, allocation_file = (Handle * 3)(), c_int(), c_int()
    fill(memory := alloc(2 * MIB), 2 * MIB, WORD)
    call("cuIpcGetMemHandle", byref(handles[0]), memory)
    call("cuIpcGetEventHandle", byref(handles[1]), make("cuEventCreate", INTERPROCESS_EVENT))
    pool = make("cuMemPoolCreate", struct.pack("<4i72x", 1, DESCRIPTOR, 1, 0))
    call("cuMemPoolExportToShareableHandle", byref(pool_file), pool, DESCRIPTOR, 0)
    allocation = make("cuMemCreate", 2 * MIB, struct.pack("<4i16x", 1, DESCRIPTOR, 1, 0), 0)
    call("cuMemExportToShareableHandle", byref(allocation_file), allocation, DESCRIPTOR, 0)
    if has_fabric:
        call("cuMemExportToShareableHandle", byref(handles[2]), allocation, FABRIC, 0)
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        print("ready", flush=True)
        while True:
            with listener.accept()[0] as visitor:
                socket.send_fds(visitor, [bytes(handles)], [pool_file.value, allocation_file.value])


def try_all(path: str, has_fabric: bool) -> None:
    with socket.socket(socket.AF_UNIX) as exporter:
        exporter.connect(path)
        received, (pool_file, allocation_file), _, _ = socket.recv_fds(exporter, 4096, 2)
    memory, event, fabric = (Handle * 3).from_buffer_copy(received)
    ways = {
        "memory": lambda: read(make("cuIpcOpenMemHandle_v2", memory, 1)) == WORD,
        "event": lambda: make("cuIpcOpenEventHandle", event),
        "pool": lambda: make("cuMemPoolImportFromShareableHandle", pool_file, DESCRIPTOR, 0),
        "allocation": lambda: make("cuMemImportFromShareableHandle", allocation_file, DESCRIPTOR),
    }
    if has_fabric:
        ways["fabric"] = lambda: make("cuMemImportFromShareableHandle", byref(fabric), FABRIC)
    results = {}
    for name, way in ways.items():
        try:
            results[name] = "opened" if way() else "wrong"
        except CudaError as error:
            results[name] = f"error {error.args[0]}"
    print(json.dumps(results))


if __name__ == "__main__":
    start()
    (export if sys.argv[1] == "export" else try_all)(sys.argv[2], "fabric" in sys.argv[3:])
