"""PyTorch's other allocators, and its sharing between processes, give what they give natively."""

import importlib.util
import sys
from pathlib import Path

import pytest
from both_ways import BothWays

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")]
SCRIPTS = Path(__file__).parent / "scripts"


def run_both_ways(direct, remote, script, allocator):
    command = remote.foreign(sys.executable, SCRIPTS / script)
    return BothWays(direct, remote, *command, env=lambda way: {"PYTORCH_CUDA_ALLOC_CONF": allocator})


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_an_allocator(direct, remote, allocator):
    runs = run_both_ways(direct, remote, "allocator.py", allocator)
    runs.expect_status(0)
    runs.expect_same_output()
    runs.expect(allocator in runs.remote.stdout, "that allocator to be in use")


@pytest.mark.parametrize("allocator", ["expandable_segments:False", "expandable_segments:True"])
def test_tensors_and_events_pass_between_processes(direct, remote, allocator):
    runs = run_both_ways(direct, remote, "two_processes.py", allocator)
    if runs.native.returncode != 0 and "pidfd" in runs.native.stderr:
        pytest.skip("this kernel or container does not allow pidfd_getfd")
    runs.expect_status(0)
    runs.expect_same_output()
