"""The programs that `real_tcp.py` runs at the ends of its link. Each prints its times, in seconds, as JSON."""

from __future__ import annotations

import ctypes
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from subject import REPLY_TAG

SERVER = "10.77.0.2"
BARE_PORT, LINK_PORT = 9000, 9001
BULK = 16 << 20
FOREVER = -1


class Library:
    """A C library whose functions return 0 for success."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)

    def __getattr__(self, name: str) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            if result := getattr(self._library, name)(*arguments):
                raise OSError(f"{name} gave {result}")

        return call

    def make(self, name: str, *arguments: object) -> ctypes.c_void_p:
        """Calls a function whose last parameter is the handle that it makes."""
        handle = ctypes.c_void_p()
        getattr(self, name)(*arguments, ctypes.byref(handle))
        return handle


def timed(action: Callable[..., object], *arguments: object) -> float:
    start = time.monotonic()
    action(*arguments)
    return time.monotonic() - start


# ---- Bare TCP, with the congestion control of a stock kernel ----


def serve_bare() -> None:
    def answer(connection: socket.socket) -> None:
        reader = connection.makefile("rb")
        while size := int.from_bytes(reader.read(4), "little"):
            reader.read(size)
            connection.sendall(b"!")

    listener = socket.create_server((SERVER, BARE_PORT))
    print("ready", flush=True)
    while True:
        threading.Thread(target=answer, args=(listener.accept()[0],), daemon=True).start()


class Bare:
    def __init__(self) -> None:
        self._socket = socket.create_connection((SERVER, BARE_PORT))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def upload(self, data: bytes) -> None:
        self._socket.sendall(len(data).to_bytes(4, "little") + data)
        self._socket.recv(1)


# ---- A CUDA program ----


class Gpu:
    def __init__(self) -> None:
        self._cuda = Library("libcuda.so.1")
        context, self._memory = ctypes.c_void_p(), ctypes.c_uint64()
        self._cuda.cuInit(0)
        self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        self._cuda.cuCtxSetCurrent(context)
        self._cuda.cuMemAlloc_v2(ctypes.byref(self._memory), ctypes.c_size_t(BULK))

    def upload(self, data: bytes) -> None:
        """Reads the last byte back, since a synchronize may return before an upload has arrived."""
        last = ctypes.create_string_buffer(1)
        self._cuda.cuMemcpyHtoD_v2(self._memory, data, ctypes.c_size_t(len(data)))
        self._cuda.cuMemcpyDtoH_v2(last, ctypes.c_uint64(self._memory.value + len(data) - 1), ctypes.c_size_t(1))
        assert last.raw == data[-1:]


def time_uploads(carrier: str, size: str, count: str, pause: str, lead: str) -> list[float]:
    """Of random bytes, which no cache or compression can shorten."""
    end = Gpu() if carrier == "outboard" else Bare()
    if int(lead):
        end.upload(os.urandom(int(lead)))
    times = []
    for _ in range(int(count)):
        data = os.urandom(int(size))
        time.sleep(float(pause))
        times.append(timed(end.upload, data))
    return times


def time_moves(count: str, *route_options: str) -> list[float]:
    """From a change of this end's address until a small copy has come back."""
    gpu, times = Gpu(), []
    for move in range(int(count)):
        time.sleep(0.1 + move * 0.13)  # So that the moves fall differently among the link's timers.
        script = f"""address flush dev eth0
                     address add 10.77.0.{10 + move}/24 dev eth0
                     route replace {SERVER} dev eth0 {" ".join(route_options)}"""
        subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)
        times.append(timed(gpu.upload, b"x"))
    return times


# ---- The link library ----


class Outgoing(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("metadata", ctypes.c_char_p),
        ("metadata_size", ctypes.c_size_t),
        ("parts", ctypes.c_void_p),
        ("part_count", ctypes.c_size_t),
        ("reply_to", ctypes.c_uint64),
        ("channel", ctypes.c_uint32),
        ("flags", ctypes.c_uint32),
    )


class Incoming(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("id", ctypes.c_uint64),
        ("reply_to", ctypes.c_uint64),
        ("metadata", ctypes.POINTER(ctypes.c_double)),
        ("metadata_size", ctypes.c_size_t),
        ("payload_size", ctypes.c_size_t),
        ("channel", ctypes.c_uint32),
        ("reserved", ctypes.c_uint32),
        ("payload", ctypes.c_void_p),
    )


def open_hub(library: str) -> tuple[Library, ctypes.c_void_p, bytes]:
    link, key = Library(library), b"only for this benchmark"
    return link, link.make("ob_hub_create", key, ctypes.c_size_t(len(key))), f"{SERVER}:{LINK_PORT}".encode()


def receive_beside_bulk(library: str) -> list[float]:
    """How long each small message took to arrive. Both ends have the same clock."""
    link, hub, address = open_hub(library)
    listener = link.make("ob_listener_open", hub, address, None, None)
    print("ready", flush=True)
    endpoint = link.make("ob_listener_accept", listener, FOREVER)
    message, missing, times = Incoming(ctypes.sizeof(Incoming)), BULK, []
    while missing:
        link.ob_endpoint_receive(endpoint, FOREVER, ctypes.byref(message))
        missing -= message.payload_size
        if message.metadata_size:
            times.append(time.monotonic() - message.metadata[0])
    return times


def send_beside_bulk(library: str, size: str, lanes: str) -> None:
    """The bulk in messages of that size, and on another channel the time, every 20 ms."""
    link, hub, address = open_hub(library)
    link.ob_hub_set(hub, b"lanes", lanes.encode())
    endpoint = link.make("ob_hub_connect", hub, address, 5000)
    payload = ctypes.create_string_buffer(int(size))
    part = (ctypes.c_size_t * 2)(ctypes.addressof(payload), len(payload))

    def send(**fields: Any) -> None:
        link.ob_endpoint_send(endpoint, ctypes.byref(Outgoing(ctypes.sizeof(Outgoing), **fields)), FOREVER, None)

    def send_bulk() -> None:
        for _ in range(BULK // len(payload)):
            send(parts=ctypes.addressof(part), part_count=1, channel=1)

    threading.Thread(target=send_bulk, daemon=True).start()
    while True:
        time.sleep(0.02)
        send(metadata=bytes(ctypes.c_double(time.monotonic())), metadata_size=8)


if __name__ == "__main__":
    print(REPLY_TAG + json.dumps({"times": globals()[sys.argv[1]](*sys.argv[2:])}), flush=True)
