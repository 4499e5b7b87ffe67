import contextlib
import importlib.util
import os
from pathlib import Path

import pytest
from launchers import ThroughOutboard


@pytest.fixture(scope="session")
def nvidias_cupti():
    """PyTorch's, or else the one that came with the headers."""
    packages = importlib.util.find_spec("nvidia")
    folders = [*(packages.submodule_search_locations if packages else []), Path(__file__).parents[2] / ".deps/nvidia"]
    return next(path for folder in folders for path in Path(folder).glob("cu13/lib/libcupti.so.13"))


@pytest.fixture
def serve(build_dir, on_gpu, tmp_path):
    """Starts a server with that --cupti."""
    with contextlib.ExitStack() as running:

        def start(cupti="none", driver=None, **environment):
            folder = tmp_path / f"server{len(list(tmp_path.glob('server*')))}"
            folder.mkdir()
            launcher = ThroughOutboard(build_dir, on_gpu, folder, {"OUTBOARD_CUPTI": str(cupti), **environment})
            launcher.test_driver = driver or launcher.test_driver
            return running.enter_context(launcher)

        yield start


@pytest.fixture(params=["events", pytest.param("CUPTI", marks=pytest.mark.gpu)])
def timed(request, serve, nvidias_cupti):
    """Runs programs through a server that times work in each of its two ways."""
    launcher = serve(nvidias_cupti if request.param == "CUPTI" else "none")
    yield launcher
    assert "cannot time" not in launcher.server_log()


@pytest.fixture
def profiled(build_dir, nvidias_cupti, monkeypatch, on_gpu):
    """The start of the command for a scene of profiled.c."""
    if on_gpu:  # the library is not where it was at the build
        monkeypatch.setenv("LD_LIBRARY_PATH", f"{os.environ.get('LD_LIBRARY_PATH', '')}:{nvidias_cupti.parent}")
    return [build_dir / "tests/profile/profiled", build_dir / "tests/contract/basic.fatbin"]
