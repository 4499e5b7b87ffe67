"""Runs jobs through a slow link, and reads what they say of their time."""

import contextlib
import re
import subprocess

from launchers import clean_environment, run_to_end

CAUSES = ("program", "waiting for the GPU", "network", "transfers")

# The start of a Python program that uses the driver.
PRELUDE = """\
import ctypes, os, sys, threading, time
released, held = ctypes.CDLL("libcuda.so.1"), ctypes.PyDLL("libcuda.so.1")  # as to the GIL
libc = ctypes.CDLL(None)
context, word = ctypes.c_void_p(), ctypes.c_uint64()
released.cuInit(0), released.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), released.cuCtxSetCurrent(context)
released.cuMemAlloc_v2(ctypes.byref(word), 4)
def work(): assert released.cuMemsetD8_v2(word, 1, 4) == 0
"""


def command(remote, *words, address=None):
    return [remote.outboard, "run", "--server", address or remote.address, "--key-file", remote.folder / "key", *words]


def run(remote, *words, address=None, env=None):
    return run_to_end(command(remote, *words, address=address), clean_environment() | (env or {}))


@contextlib.contextmanager
def slow_link(remote, *terms):
    """Gives the address of a relay with that round trip in microseconds, and perhaps a rate in Mbit/s."""
    relay = [remote.build_dir / "bin/slow_link", "0", remote.address.rpartition(":")[2], *map(str, terms)]
    with subprocess.Popen(relay, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def seconds_by_cause(stderr):
    return {cause: float(re.search(rf"^outboard:   {cause} +([\d.]+) s", stderr, re.M)[1]) for cause in CAUSES}
