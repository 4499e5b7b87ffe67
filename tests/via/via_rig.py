"""Runs `outboard run --via` in a scratch home, and finds whatever it leaves running."""

import atexit
import contextlib
import os
import shlex
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest
from cli_rig import Rig, assert_one_line, is_gone, wait_until
from launchers import reserve_port

__all__ = ["assert_one_line", "wait_until"]

# For each line, sends 6 MiB to the GPU, and checks that what the line before sent is still there.
CLIENT = """
import ctypes as c, os, sys
cuda, context, memory, size, held = c.CDLL("libcuda.so.1"), c.c_void_p(), c.c_uint64(), c.c_size_t(6 << 20), None
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0) or cuda.cuCtxSetCurrent(context))
assert not cuda.cuMemAlloc_v2(c.byref(memory), size)
print(os.environ["OUTBOARD_SERVER"], os.environ["OUTBOARD_KEY"], flush=True)
for _ in sys.stdin:
    back = c.create_string_buffer(size.value)
    failed = cuda.cuMemcpyDtoH_v2(back, memory, size) or (held and back.raw != held)
    held = os.urandom(size.value)
    failed = failed or cuda.cuMemcpyHtoD_v2(memory, held, size) or cuda.cuCtxSynchronize()
    print("failed" if failed else "ok", flush=True)
"""


def find_program(name, *folders):
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.defpath, "/usr/sbin"]))
    if found is None:
        pytest.skip(f"{name} is not installed: see docs/internals/testing.md")
    return found


def write_program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def free_port():
    reservation = reserve_port()
    atexit.register(reservation.close)
    return reservation.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def step(client):
    client.stdin.write("\n")
    client.stdin.flush()
    return client.stdout.readline().strip()


class ViaRig(Rig):
    """Processes at both ends carry `mark` in their environment."""

    def __init__(self, build_dir, home, on_gpu):
        super().__init__(build_dir, home)
        self.mark = f"VIA_TEST={home}"
        self.environment["VIA_TEST"] = str(home)
        if on_gpu:
            self.environment |= {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        else:
            self.environment["OUTBOARD_VIA_SERVE"] = f"--driver '{self.driver}'"

    def running(self, name=None):
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self.mark.encode() in (folder / "environ").read_bytes().split(b"\0") and not is_gone(folder.name):
                    found[int(folder.name)] = (folder / "comm").read_text().strip()
        return {pid: each for pid, each in found.items() if name in (None, each)}

    def kill(self, name, number=signal.SIGKILL):
        (pid,) = self.running(name)
        os.kill(pid, number)
        return pid

    def assert_nothing_is_left(self):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.running())
        assert not (left := self.running()), left

    def start_client(self, *options, **popen_options):
        return self.start(self.outboard, "run", *options, "--", sys.executable, "-c", CLIENT, **popen_options)

    def client(self, *options, **popen_options):
        """Returns a program that holds a session, the address that it dialled, and its key."""
        process = self.start_client(*options, **popen_options)
        line = process.stdout.readline()
        assert line, process.stderr.read()
        assert step(process) == "ok"
        return process, *line.split()

    def start_standby(self, on_gpu):
        """Returns the options with which a job can move to a new server that has the user's usual key."""
        driver = [] if on_gpu else ["--driver", str(self.build_dir / "test-driver/packing/libcuda.so.1")]
        address, port_file = f"127.0.0.1:{free_port()}", self.home / "standby-port"
        self.start(self.outboard, "serve", "--listen", address, "--port-file", port_file, *driver, env={"VIA_TEST": ""})
        wait_until(port_file.exists)
        return ["--standby", address, *(["--via-serve", shlex.join(driver)] if driver else [])]

    def port_is_tunnel(self, address):
        """Whether the controller, rather than the server, listens there."""
        local = f"0100007F:{int(address.rpartition(':')[2]):04X}"
        rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
        inode = next(row[9] for row in rows if row[1] == local and row[3] == "0A")
        (controller,) = self.running("outboard-via")
        with contextlib.suppress(FileNotFoundError):
            return any(os.readlink(fd) == f"socket:[{inode}]" for fd in Path(f"/proc/{controller}/fd").iterdir())

    def close(self):
        for pid in self.running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        super().close()
