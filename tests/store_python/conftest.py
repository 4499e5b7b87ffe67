import pytest
from launchers import ThroughOutboard, clean_environment


@pytest.fixture(scope="module")
def server(build_dir, on_gpu, tmp_path_factory):
    with ThroughOutboard(build_dir, on_gpu, tmp_path_factory.mktemp("store")) as started:
        yield started


@pytest.fixture
def space(request):
    """Each test has one of its own."""
    return request.node.name[:100]


@pytest.fixture
def open_store(outboard, server, space):
    return lambda **options: outboard.Store(server.address, key_file=server.folder / "key", space=space, **options)


@pytest.fixture
def store(open_store):
    with open_store() as opened:
        yield opened


@pytest.fixture
def environment(server, build_dir):
    """For programs that find the store by themselves."""
    return clean_environment() | {
        "OUTBOARD_STORE": server.address,
        "OUTBOARD_KEY_FILE": str(server.folder / "key"),
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": str(build_dir / "lib/python"),
    }
