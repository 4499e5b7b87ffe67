"""bench/everyday.py, over the test driver."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"
JOBS = """
import ctypes, os
from everyday_jobs import timed
from subject import read_counters

def reads():
    cuda, context, address, word = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_uint32()
    cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), cuda.cuCtxSetCurrent(context)
    cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(4))

    def step():
        cuda.cuMemsetD32_v2(address, 7, ctypes.c_size_t(1))
        cuda.cuMemcpyDtoH_v2(ctypes.byref(word), address, ctypes.c_size_t(4))
        return word.value

    return timed(step, warm=1, repeats=4)

JOBS = {"reads": reads, "lies": lambda: timed(lambda: reads().check + bool(read_counters())), "fails": lambda: 1 / 0}
JOBS["relaxed"] = lambda: timed(lambda: bool(reads().counts) == ("OUTBOARD_RELAXED" in os.environ))
"""


@pytest.fixture
def everyday(plain_build, on_gpu, tmp_path):
    def run(*arguments):
        (tmp_path / "jobs.py").write_text(JOBS)
        command = [sys.executable, BENCH / "everyday.py", "--build-dir", plain_build, "--jobs", "3"]
        command += ["--jobs-file", tmp_path / "jobs.py", "--json", tmp_path / "saved.json", *arguments]
        command += [] if on_gpu else ["--driver", plain_build / "test-driver/libcuda.so.1"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    return run


def test_a_job_has_its_round_trips_beside_its_reads(everyday, tmp_path):
    done = everyday("reads", "--rtt-ms", "0,20")
    assert done.returncode == 0, done.stderr
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines()[2:]]
    assert [(row[1], row[4], row[5], row[-1]) for row in rows] == [("0", "1", "1", "equal"), ("20", "1", "1", "equal")]
    runs = json.loads((tmp_path / "saved.json").read_text())["runs"]["reads"]
    assert runs["20"]["ms"] >= 20 and runs["native"]["counts"] is None


@pytest.mark.parametrize(("job", "said"), [("lies", "differs"), ("fails", "ZeroDivisionError"), ("none", "from reads")])
def test_what_goes_wrong_is_named(everyday, job, said):
    done = everyday(job, "--rtt-ms", "0")
    assert done.returncode != 0 and said in done.stdout + done.stderr


def test_relaxed_reaches_the_job(everyday):
    done = everyday("relaxed", "--rtt-ms", "0", "--relaxed")
    assert done.returncode == 0, done.stdout + done.stderr
