"""bench/moves.py, over the test driver."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"
WORKLOADS = """
import ctypes
from subject import read_counters

def counts(is_shared=False, error=lambda: 0):
    cuda, context, address, word = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_uint32()
    cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), cuda.cuCtxSetCurrent(context)
    cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(4))
    cuda.cuMemsetD32_v2(address, 7, ctypes.c_size_t(1))
    if is_shared:
        cuda.cuIpcGetMemHandle(ctypes.create_string_buffer(64), address)

    def step(n):
        cuda.cuMemcpyDtoH_v2(ctypes.byref(word), address, ctypes.c_size_t(4))
        cuda.cuMemsetD32_v2(address, word.value + n, ctypes.c_size_t(1))
        return word.value + error()

    return step

WORKLOADS = {
    "counts": (counts, 1),
    "lies": (lambda: counts(error=lambda: bool(read_counters())), 1),
    "shares": (lambda: counts(is_shared=True), 1),
}
"""


@pytest.fixture
def moves(plain_build, on_gpu, tmp_path):
    def run(*arguments):
        (tmp_path / "own.py").write_text(WORKLOADS)
        command = [sys.executable, BENCH / "moves.py", "--build-dir", plain_build]
        command += ["--workloads-file", tmp_path / "own.py", *arguments]
        command += [] if on_gpu else ["--driver", plain_build / "test-driver/packing/libcuda.so.1"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    return run


def test_a_workload_has_a_pause_for_each_move_and_natives_check(moves):
    done = moves("counts")
    assert done.returncode == 0, done.stderr
    name, _, move_s, pause_s, check = (cell.strip() for cell in done.stdout.splitlines()[2].split("|")[1:-1])
    assert (name, len(move_s.split(",")), len(pause_s.split(",")), check) == ("counts", 3, 3, "equal")


@pytest.mark.parametrize(("name", "said"), [("lies", "differs"), ("shares", "shares memory"), ("none", "from counts")])
def test_what_goes_wrong_is_named(moves, name, said):
    done = moves(name, "--moves", "1")
    assert done.returncode != 0 and said in done.stdout + done.stderr
