import contextlib

import pytest
from content_rig import CachingServer


@pytest.fixture
def serve(build_dir, on_gpu, tmp_path):
    """Starts a server in place of the one before. All have the same key and cache, unless told otherwise."""
    with contextlib.ExitStack() as running:

        def start(folder=tmp_path, server_env=None, link=(1000, 1000), **settings):
            running.close()
            server = CachingServer(build_dir, on_gpu, folder, tmp_path / "cache", settings, server_env or {}, link)
            return running.enter_context(server)

        yield start


@pytest.fixture
def server(serve):
    return serve()
