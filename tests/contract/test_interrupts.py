"""Ctrl-C during a long transfer."""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time

import pytest
from launchers import PATIENCE_SECONDS, clean_environment

MIB = 1 << 20
PLAIN = {"OUTBOARD_NO_CACHE": "1", "OUTBOARD_NO_COMPRESSION": "1"}
NOTEBOOK = """
import ctypes, os
cuda, context, device, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64(), 40 << 20
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(device), ctypes.c_size_t(size)) == 0
noise, word = os.urandom(size), ctypes.create_string_buffer(4)
print(os.getpid(), flush=True)
try:
    cuda.cuMemcpyHtoD_v2(device, noise, ctypes.c_size_t(size))
except KeyboardInterrupt:
    print("interrupted")
assert cuda.cuMemcpyHtoD_v2(device, b"abcd", ctypes.c_size_t(4)) == 0
assert cuda.cuMemcpyDtoH_v2(word, device, ctypes.c_size_t(4)) == 0
print(word.raw.decode())
"""


class Transfer:
    """A program that has printed its process id, and begun."""

    def __init__(self, program: subprocess.Popen[bytes]) -> None:
        assert program.stdout and program.stderr
        self.program, self.errors, self.presses = program, program.stderr, 0
        self.pid = int(program.stdout.readline())

    def press(self) -> None:
        self.presses += 1
        os.kill(self.pid, signal.SIGINT)

    def press_until_answered(self) -> str:
        """A press counts only once the call has begun to wait, which on a loaded machine takes any time."""
        time.sleep(0.5)
        self.press()
        while not select.select([self.errors], [], [], 3)[0]:
            self.press()
        return self.errors.readline().decode()

    def finish(self) -> tuple[list[str], str]:
        out, errors = self.program.communicate()
        return out.decode().split(), errors.decode()


@contextlib.contextmanager
def running(remote, *command, env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(remote.command(*command), env=clean_environment() | env, **pipes) as program:
        watchdog = threading.Timer(PATIENCE_SECONDS, program.kill)
        watchdog.start()
        try:
            yield Transfer(program)
        finally:
            watchdog.cancel()
            program.kill()


@pytest.mark.parametrize(
    ("way", "mib", "settings"),
    [
        ("up", 100, {}),
        ("up", 48, PLAIN),
        ("up-pinned", 48, {}),
        ("up-async", 48, {}),
        ("up-async-pinned", 48, {}),
        ("down", 48, {}),
        ("down-async-pinned", 48, PLAIN),
    ],
)
def test_the_second_abandons_and_the_session_goes_on(remote, contract, slow_down, way, mib, settings):
    slow_down(5, 40)
    env = {"WAY": way, "MIB": str(mib)} | settings
    with running(remote, contract, "transfer_until_interrupted", env=env) as transfer:
        assert re.search(r"has [\d.]+ MB to go.*press Ctrl-C again", transfer.press_until_answered())
        assert "abandoned the transfer" in transfer.press_until_answered()
        assert transfer.finish() == (["pressed"] * transfer.presses + ["CUDA_ERROR_TIMEOUT", "ok"], "")
    assert remote.report["bytes_sent"] + remote.report["bytes_received"] < (mib - 4) * MIB


def test_the_second_abandons_what_a_fast_link_would_take_as_it_is(remote, contract, slow_down):
    slow_down(1, 40)  # The call first searches the bytes, which takes a sanitized build many seconds.
    env = {"WAY": "up-async-pinned", "MIB": "400", "OUTBOARD_TEST_LINK_RATE": "2000000000"}
    with running(remote, contract, "transfer_until_interrupted", env=env) as transfer:
        assert "press Ctrl-C again" in transfer.press_until_answered()
        assert "abandoned the transfer" in transfer.press_until_answered()
        assert transfer.finish()[0][-2:] == ["CUDA_ERROR_TIMEOUT", "ok"]
    assert remote.report["bytes_sent"] < 400 * MIB


def test_one_only_says_how_long_is_left(remote, contract, slow_down):
    slow_down(5, 40)
    with running(remote, contract, "transfer_until_interrupted", env={"WAY": "up-pinned", "MIB": "24"}) as transfer:
        time.sleep(0.5)
        assert re.search(r"to go, which takes about \d+s", transfer.press_until_answered())
        assert transfer.finish() == (["pressed"] * transfer.presses + ["CUDA_SUCCESS", "ok"], "")


def test_nothing_is_abandoned_that_a_host_function_may_wait_for(remote, contract, slow_down):
    slow_down(5, 40)
    env = {"WAY": "up-async-held", "MIB": "24"}
    with running(remote, contract, "transfer_until_interrupted", env=env) as transfer:
        for _ in range(2):
            assert "cannot be abandoned, because a host function" in transfer.press_until_answered()
        assert transfer.finish()[0][-2:] == ["CUDA_SUCCESS", "ok"]


def test_a_program_without_a_handler_ends_at_the_first(remote, contract, slow_down):
    slow_down(5, 40)
    with running(remote, contract, "transfer_until_interrupted", env={"WAY": "up-unhandled", "MIB": "48"}) as transfer:
        assert transfer.press_until_answered() == ""
        assert transfer.program.wait() == -signal.SIGINT


def test_python_gets_its_keyboard_interrupt(remote, slow_down):
    slow_down(5, 40)
    with running(remote, *remote.foreign(sys.executable, "-c", NOTEBOOK), env={}) as transfer:
        assert "press Ctrl-C again" in transfer.press_until_answered()
        assert "abandoned the transfer" in transfer.press_until_answered()
        assert transfer.finish() == (["interrupted", "abcd"], "")
    assert remote.report["bytes_sent"] < 36 * MIB
