"""bench/first_result.py, and with it bench/one_shot.py, on the test driver."""

import json
import sys
from pathlib import Path

from launchers import clean_environment, run_to_end

WORKLOADS = """
import ctypes
WORKLOADS = {"start": (lambda: lambda steps: steps + ctypes.CDLL("libcuda.so.1").cuInit(0), 7)}
"""


def test_each_run_is_timed_with_its_round_trips(plain_test_driver, build_dir, tmp_path):
    (tmp_path / "workloads.py").write_text(WORKLOADS)
    command = [sys.executable, Path(__file__).parents[2] / "bench/first_result.py", "start", "--imports", ""]
    command += ["--build-dir", build_dir, "--driver", build_dir / "test-driver/libcuda.so.1", "--rtt-ms", "20"]
    command += ["--workloads-file", tmp_path / "workloads.py", "--json", tmp_path / "new/runs.json", "--no-native"]
    done = run_to_end(command, clean_environment())
    assert done.returncode == 0, done.stderr
    runs = json.loads((tmp_path / "new/runs.json").read_text())["runs"]
    assert list(runs) == ["first time", "again"]
    for run in runs.values():
        assert run["check"] == 7 and run["seconds"] > 0.02 * run["counters"]["round_trips"] > 0
