"""Options and fixtures for every test. docs/internals/testing.md describes them."""

import fcntl
import importlib
import itertools
import os
import signal
import site
import sys
from pathlib import Path

import pytest
from launchers import Direct, ThroughOutboard

LONGEST = ("test_on_soft_roce", "test_kubernetes.py", "test_slurm.py", "test_unit[link.", "tests/differential/")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use NVIDIA's driver in place of the test driver")
    parser.addoption("--build-dir", type=Path, default=Path(__file__).parents[1] / "build", help="the build to test")


def pytest_configure(config):
    build = config.getoption("--build-dir")
    if not build.is_dir():
        raise pytest.UsageError(f"{build} does not exist; run make, or name a build with --build-dir")
    # `nohup` and `&` ignore these, and so would the programs that tests signal. A handler is not passed on to them.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    # NVIDIA's driver maps memory where ASan keeps a gap.
    os.environ.setdefault("ASAN_OPTIONS", "protect_shadow_gap=0")
    os.environ.setdefault("UBSAN_OPTIONS", "print_stacktrace=1")


def pytest_collection_modifyitems(items):
    """Long tests start first, so that none runs alone at the end. Other tests go between them, because a worker takes
    its next test before it starts the one in hand."""
    is_long = {item: any(part in item.nodeid for part in LONGEST) for item in items}
    long, others = ([item for item in items if is_long[item] == wanted] for wanted in (True, False))
    items[:] = [item for pair in itertools.zip_longest(long, others) for item in pair if item]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("--gpu"):
        pytest.skip("needs a GPU: run make test-gpu")


@pytest.fixture(scope="session")
def build_dir(pytestconfig):
    return pytestconfig.getoption("--build-dir").resolve()


@pytest.fixture(scope="session")
def on_gpu(pytestconfig):
    return pytestconfig.getoption("--gpu")


@pytest.fixture(scope="session", autouse=True)
def _keep_out_of_home(tmp_path_factory):
    os.environ["PYTHONUSERBASE"] = site.getuserbase()  # what `pip install --user` put there stays in reach
    os.environ["HOME"] = str(tmp_path_factory.mktemp("home"))
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "CUDA_CACHE_PATH"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def _share_gpu(request, on_gpu, tmp_path_factory):
    if not on_gpu or not hasattr(request.config, "workerinput"):
        yield
        return
    with open(tmp_path_factory.getbasetemp().parent / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if request.node.get_closest_marker("whole_gpu") else fcntl.LOCK_SH)
        yield


@pytest.fixture(scope="session")
def direct(build_dir, on_gpu):
    """Runs programs on the driver under test, with no Outboard."""
    return Direct(build_dir, on_gpu)


@pytest.fixture
def remote(build_dir, on_gpu, tmp_path):
    """Runs programs through a server of this test's own, on the driver under test."""
    with ThroughOutboard(build_dir, on_gpu, tmp_path) as launcher:
        yield launcher


@pytest.fixture(params=["direct", "remote"])
def each_way(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def is_sanitized(build_dir):
    return b"libasan.so" in (build_dir / "bin/outboard").read_bytes()


@pytest.fixture(scope="session")
def plain_build(build_dir, is_sanitized):
    """`build_dir`, for a test that is skipped under sanitizers."""
    if is_sanitized:
        pytest.skip("not repeated under sanitizers")
    return build_dir


@pytest.fixture(scope="session")
def outboard(request, build_dir):
    """The package. Under sanitizers it loads only if pytest itself was started with ASan's runtime preloaded."""
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        request.getfixturevalue("plain_build")
    sys.path.insert(0, str(build_dir / "lib/python"))
    return importlib.import_module("outboard")


@pytest.fixture(scope="session")
def plain_test_driver(plain_build, on_gpu):
    """`plain_build`, for a test that is skipped on a GPU too."""
    if on_gpu:
        pytest.skip("uses the test driver: run make test")
    return plain_build
