import resource

import pytest
from load_rig import IS_FULL


@pytest.fixture(autouse=True)
def _be_patient_with_full_sizes(monkeypatch):
    if IS_FULL:
        monkeypatch.setattr("launchers.PATIENCE_SECONDS", 900)


@pytest.fixture
def test_driver_only(plain_build, on_gpu):
    if on_gpu:
        pytest.skip("uses the test driver: run make test-load")


@pytest.fixture
def all_descriptors():
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (usual[1], usual[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, usual)
