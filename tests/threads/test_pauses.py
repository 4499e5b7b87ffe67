"""Threads, with a client that pauses wherever it may (src/client/session/lock.h): under ASan in the sanitized build,
and under TSan in the plain one."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

CONTRACTS = re.findall(
    r"^(?:CONTRACT|SUBJECT)\w*\((\w+)\)", (Path(__file__).parents[1] / "contract/threads.c").read_text(), re.M
)


@pytest.fixture
def check(remote, build_dir, on_gpu):
    if on_gpu:
        pytest.skip("tests the client alone")
    prefix = ["env", "OUTBOARD_TEST_PAUSES=1"]
    shim = build_dir / "tests/threads/libcuda.so.1"
    if b"libasan.so" not in remote.outboard.read_bytes():
        runtime = re.search(rb"libtsan\.so\.\d+", shim.read_bytes()).group().decode()
        prefix += [f"LD_PRELOAD={runtime}", f"LD_LIBRARY_PATH={shim.parent}", "TSAN_OPTIONS=halt_on_error=1"]
        # Older TSan runtimes cannot start under the wider address randomization of newer kernels.
        if shutil.which("setarch") and subprocess.run(["setarch", "-R", "true"], check=False).returncode == 0:
            prefix = ["setarch", "-R", *prefix]
    return lambda *command: remote.check(*prefix, *command)


@pytest.mark.parametrize("name", [*CONTRACTS, "threads_and_streams_share_a_pool_at_random"])
def test_contract(check, build_dir, name):
    assert check(build_dir / "tests/contract/contract", name) == "ok\n"


@pytest.mark.parametrize("first_seed", [1, 65, 129])
def test_random_programs(check, build_dir, first_seed):
    assert len(check(build_dir / "tests/differential/differ", str(first_seed), "24").splitlines()) == 24
