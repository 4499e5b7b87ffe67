"""Each CUDA free reports its address and size before the release, whichever runtime makes it."""

import pytest

each_runtime = pytest.mark.parametrize(
    ("runtime", "start"), [("static", "early"), ("shared", "early"), ("shared", "late")]
)


@pytest.mark.gpu  # the runtime needs undocumented tables, which the test driver lacks
@each_runtime
def test_natively(direct, build_dir, runtime, start):
    assert direct.check(build_dir / f"tests/memwatch/cuda_frees_{runtime}", start) == "ok\n"


@each_runtime
def test_through_outboard(remote, build_dir, runtime, start):
    assert remote.check(build_dir / f"tests/memwatch/cuda_frees_{runtime}", start) == "ok\n"
