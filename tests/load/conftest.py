import pytest


@pytest.fixture
def test_driver_only(plain_build, on_gpu):
    if on_gpu:
        pytest.skip("uses the test driver: run make test-load")
