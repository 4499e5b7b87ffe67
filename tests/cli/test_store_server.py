"""The tensor store under `outboard serve`: its process, its directory, and whose tensors are whose."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from cli_rig import assert_one_line, is_gone, wait_until
from store_rig import (
    CLOSED,
    DENIED,
    DISK,
    FULL,
    NOT_FOUND,
    REFUSED,
    TRAINER,
    Client,
    add_key,
    assert_fails,
    resident_bytes,
    store_process,
)


def test_it_starts_on_demand_and_needs_no_gpu(rig):
    served = rig.serve("--driver", rig.home / "no-driver", "--store-limit", "1M")
    assert not store_process(served)
    client = Client(rig)
    version = client("put a 5 600")
    assert client("get a") == 5
    assert_fails(client("put b 5 600"), FULL, "--store-limit")
    (process,) = store_process(served)
    client.say(f"wait {version}")
    served.process.terminate()
    assert_fails(client.hear(), CLOSED, "has ended")
    assert served.process.wait(20) == 0 and is_gone(process)


@pytest.mark.parametrize("victim", ["store", "server"])
def test_an_acknowledged_snapshot_survives_kill_9(rig, victim):
    served = rig.serve("--store-dir", rig.home / "new/folder")
    writer = Client(rig)
    writer.say("save weights 1024")
    acknowledged = [writer.hear() for _ in range(3)][-1]
    os.kill(store_process(served)[0] if victim == "store" else served.process.pid, signal.SIGKILL)
    while isinstance(answer := writer.hear(), int):
        acknowledged = answer
    if victim == "store":
        wait_until(lambda: "store's process died" in served.log.read_text())
    else:
        rig.serve("--store-dir", rig.home / "new/folder")
    reader = Client(rig)
    value = reader("get weights")
    assert value in (acknowledged, acknowledged + 1)
    assert reader("snapshot") > 0
    (snapshot,) = (rig.home / "new/folder/owner").glob("*.safetensors")
    with snapshot.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    assert header["weights"] == {"dtype": "I64", "shape": [131072], "data_offsets": [0, 1 << 20]}


def test_a_killed_trainer_is_named(rig):
    rig.serve()
    zero, one = Client(rig), Client(rig)
    assert (zero("join 0"), one("join 1")) == (0, 0)
    zero.say("barrier")
    one.process.kill()
    assert_fails(zero.hear(), TRAINER, 'trainer "one"')


def test_keys_see_only_what_is_shared_with_them(rig):
    served = rig.serve("--store-dir", rig.home / "store")
    alice_key, bob_key = add_key(rig, "alice"), add_key(rig, "bob")
    alice = Client(rig, "../models", key=alice_key)
    first = alice("put w 1 1")
    assert alice("snapshot") == first
    for key in bob_key, None:
        assert_fails(Client(rig, "../models", key=key)("get w"), NOT_FOUND, '"w"')
        assert_fails(Client(rig, "../models", "alice", key=key).opening, DENIED, "shared no space")

    assert alice("share bob 1") == 0
    bob = Client(rig, "../models", "alice", key=bob_key)
    assert bob("get w") == 1
    for line in "put w 2 1", "add w 1", "remove w", "snapshot", "join 0":
        assert_fails(bob(line), DENIED, "only for reading")
    assert (alice("share bob 2"), bob("put w 2 1"), alice("get w")) == (0, first + 1, 2)
    assert_fails(bob("share * 2"), DENIED, "only the key that owns")
    bob.say(f"wait {first + 1}")
    assert (alice("share owner 1"), alice("share bob 0")) == (0, 0)
    assert_fails(bob.hear(), DENIED, "no longer shared")
    assert_fails(bob("get w"), DENIED, "no longer shared")

    served.process.kill()
    rig.serve("--store-dir", rig.home / "store")
    assert Client(rig, "../models", "alice")("get w") == 2
    assert_fails(Client(rig, "../models", "alice", key=bob_key).opening, DENIED, "shared no space")
    names = [str(path.relative_to(rig.home)) for path in sorted(rig.home.rglob("*.s[ah]*"))]
    assert len(names) == 2 and all(re.fullmatch(r"store/[0-9a-f]{32}/[0-9a-f]{32}\.\w+", name) for name in names)


def test_revoking_a_key_ends_its_connections(rig):
    rig.serve()
    key = add_key(rig, "alice")
    alice, owner = Client(rig, key=key), Client(rig)
    alice.say(f"wait {alice('put w 1 1')}")
    assert rig.cli("key", "revoke", "alice").returncode == 0
    assert_fails(alice.hear(), CLOSED, "has ended")
    assert Client(rig, key=key).opening[0] == REFUSED
    assert_fails(Client(rig, key=add_key(rig, "alice"))("get w"), NOT_FOUND, '"w"')
    assert owner("put w 1 1") > 0


def test_a_cut_off_snapshot_is_reported_and_left_alone(rig):
    served = rig.serve("--store-dir", rig.home / "store")
    client = Client(rig)
    assert client("put w 1 8") == client("snapshot")
    served.process.kill()
    (snapshot,) = (rig.home / "store/owner").iterdir()
    whole = snapshot.read_bytes()
    os.truncate(snapshot, 4096)
    served = rig.serve("--store-dir", rig.home / "store")
    assert_fails(Client(rig).opening, DISK, snapshot.name)
    wait_until(lambda: snapshot.name in served.log.read_text())
    assert Client(rig, "another")("put w 1 1") > 0 and snapshot.stat().st_size == 4096
    snapshot.write_bytes(whole)
    assert Client(rig)("get w") == 1, "once mended, with no restart"


@pytest.mark.parametrize("flag", [["--store-limit", "lots"], ["--store-limit", "0"], ["--store-dir", "file/in"]])
def test_a_bad_flag_stops_the_server(rig, flag):
    (rig.home / "file").touch()
    assert_one_line(rig.cli("serve", "--listen", "127.0.0.1:0", *flag), flag[0], status=2)


@pytest.mark.usefixtures("plain_build")
def test_memory_follows_the_live_data(rig):
    served = rig.serve()
    client = Client(rig)
    for line in "put table 0 131072", "put table 1 131072", "pin", "add table 5 99", "put small 1 1024", "get small":
        assert isinstance(client(line), int)
    live = 129 << 20
    assert live < client("bytes") < live + 4096
    (process,) = store_process(served)
    wait_until(lambda: resident_bytes(process) < 1.1 * live)


@pytest.mark.parametrize("is_confined", [True, False])
def test_its_process_is_confined_as_a_worker_is(rig, is_confined):
    """A link leads its snapshot in among the caches."""
    folder, elsewhere = rig.home / "store", rig.home / ".cache/outboard/content/elsewhere"
    folder.mkdir()
    elsewhere.mkdir(parents=True)
    served = rig.serve("--store-dir", folder, *([] if is_confined else ["--unconfined"]))
    client = Client(rig)
    if "Without Landlock" in served.log.read_text():
        pytest.skip("this kernel has no Landlock")
    (folder / "owner").symlink_to(elsewhere)
    version = client("put a 5 1")
    if is_confined:
        assert_fails(version, DISK, "Permission denied")
        assert "Seccomp:\t2" in Path(f"/proc/{store_process(served)[0]}/status").read_text()
    else:
        assert client("snapshot") == version
    assert any(elsewhere.iterdir()) != is_confined
