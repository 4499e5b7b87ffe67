"""The store's limits on counts. tests/store/ has those on sizes."""

import contextlib
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import numpy as np
import pytest
from launchers import ThroughOutboard
from load_rig import full_only

pytestmark = pytest.mark.usefixtures("test_driver_only")


@pytest.fixture
def open_store(outboard, remote):
    return lambda servers=remote.address, **options: outboard.Store(servers, key_file=remote.folder / "key", **options)


def refused(words):
    return pytest.raises(Exception, match=words)


def test_the_limits_of_a_handle_and_a_space(open_store, remote):
    with refused("over 64 servers"):
        open_store([f"127.0.0.1:{remote.reservation.getsockname()[1]}"] * 65)
    with refused("limit of 128 bytes"):
        open_store(space="s" * 129)
    with open_store() as store:
        with refused("1 to 1024 trainers"):
            store.join(1025, 0)
        for number in range(1024):
            store.share(f"key{number}", "read")
        with refused("1024 keys at most"):
            store.share("another", "read")
        pins = [store.pin() for _ in range(1024)]
        with refused("limit of 1024 pins"):
            store.pin()
        pins.pop().release()
        store.pin().release()


def test_waits_past_the_limit_are_refused_while_the_others_go_on(open_store):
    with ThreadPoolExecutor(65) as pool, open_store() as store:
        waits = [pool.submit(store.wait, 0) for _ in range(65)]
        (first,), others = wait(waits, return_when=FIRST_COMPLETED)
        assert "limit of 64 calls that wait" in str(first.exception())
        version = store.put("ones", np.ones(1))
        assert {each.result() for each in others} == {version}


@full_only
@pytest.mark.usefixtures("all_descriptors")
def test_the_spaces_and_handles_of_a_key(open_store):
    with contextlib.ExitStack() as handles:
        for number in range(1024):
            handles.enter_context(open_store(space=str(number))).put("ones", np.ones(1))
        with refused("limit of 1024 spaces"):
            open_store(space="another")
        for _ in range(1024):
            last = handles.enter_context(open_store(space="0", timeout=10))
        with refused("2048 for one key"):
            open_store(space="0")
        assert last.get("ones") == 1


@full_only
def test_the_names_of_a_call_and_the_tensors_of_a_snapshot(outboard, build_dir, tmp_path):
    with (
        ThroughOutboard(build_dir, False, tmp_path, {"OUTBOARD_STORE_DIR": str(tmp_path / "store")}) as server,
        outboard.Store(server.address, key_file=tmp_path / "key") as store,
    ):
        with refused("limit of 64 MiB"):
            store.remove(*(f"{number:01000}" for number in range(70_000)))
        one = np.ones(1)
        for half in "ab":
            store.put({f"{half}{number}": one for number in range(250_001)})
        with refused("at most 500000 tensors"):
            store.snapshot()
        assert store.usage().tensors == 500_002
