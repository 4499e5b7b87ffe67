import contextlib

import pytest
from cli_rig import Rig


@pytest.fixture
def rig(build_dir, on_gpu, tmp_path):
    if on_gpu:
        pytest.skip("uses the test driver: run make test")
    with contextlib.closing(Rig(build_dir, tmp_path.resolve())) as made:
        yield made


@pytest.fixture
def served(rig):
    server = rig.serve()
    server.wait_until_idle()
    return server
