"""torch.profiler on a real GPU."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="needs torchvision"),
]


@pytest.mark.whole_gpu
def test_an_operators_time_agrees_with_events(timed):
    assert timed.check(*timed.foreign(sys.executable, ROOT / "tests/cases/profiler_shows_kernels.py")) == "ok\n"


@pytest.mark.whole_gpu
def test_resnet_has_natives_kernels_and_total(plain_build):
    command = [sys.executable, ROOT / "bench/profiles.py", "--build-dir", plain_build]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_graph_is_profiled_before_and_after_parking(serve):
    timed = serve()
    script = Path(__file__).parent / "parked_graph.py"
    assert timed.check(*timed.foreign(sys.executable, script)).split() == ["3", "3", "3", "84.0"]
