"""Each script checks its own results, and must print the same natively and through Outboard."""

import importlib.util
import sys
from pathlib import Path

import pytest
from both_ways import BothWays

pytestmark = pytest.mark.gpu
SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture
def run_script(direct, remote, tmp_path):
    def caches(way):  # apart, so that neither run uses what the other compiled
        return {"TRITON_CACHE_DIR": str(tmp_path / way), "CUPY_CACHE_DIR": str(tmp_path / way)}

    def run(name, package, *arguments):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
        runs = BothWays(direct, remote, *remote.foreign(sys.executable, SCRIPTS / f"{name}.py", *arguments), env=caches)
        runs.expect_status(0)
        runs.expect(remote.report["calls"] > 0, "calls to go through Outboard")
        return runs

    return run


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("triton_kernel", "triton"),
        ("numba_kernel", "numba"),
        ("cupy_libraries", "cupy"),
        ("nccl_one_rank", "torch"),
        ("data_loader", "torch"),
    ],
)
def test_a_script_prints_the_same(run_script, name, package):
    run_script(name, package).expect_same_output()


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_two_ranks_agree(run_script, backend):
    run_script("two_ranks", "torch", backend).expect_same_output()


def test_the_profiler_times_kernels(run_script):
    runs = run_script("torch_profiler", "torch")
    runs.expect_same_output()
    runs.expect("kernels timed: True" in runs.remote.stdout, "kernel times")


def test_jaxs_profiler_shows_kernels_under_their_modules(run_script):
    runs = run_script("jax_profiler", "jax")
    runs.expect_same_output()
    runs.expect(runs.remote.stdout == "['jit_early', 'jit_late'] True\n" * 2, "kernels of both modules, and a copy")
