"""The tensor store under `outboard serve`: its process, its directory, and whose tensors are whose."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from cli_rig import assert_one_line, children, is_gone, process_name, wait_until

CLOSED, REFUSED, NOT_FOUND, FULL, DISK, DENIED, TRAINER = 3, 5, 16, 19, 20, 21, 22


class Client:
    def __init__(self, rig, *space_and_owner, key=None):
        program = rig.build_dir / "tests/store/store_client"
        self.process = rig.start(program, *space_and_owner, env={"OUTBOARD_KEY": key} if key else None)
        self.opening = self.hear()

    def say(self, line):
        print(line, file=self.process.stdin, flush=True)

    def hear(self):
        """A number, or a failure's result and message."""
        result, _, rest = self.process.stdout.readline().partition(" ")
        return int(rest) if result == "ok" else (int(result), rest)

    def __call__(self, line):
        self.say(line)
        return self.hear()


def assert_fails(answer, result, words):
    assert answer[0] == result and words in answer[1], answer


def store_process(served):
    return [pid for pid in children(served.process.pid) if process_name(pid) == "outboard-store" and not is_gone(pid)]


def add_key(rig, name):
    made = rig.cli("key", "add", name)
    return re.search(r"\b[0-9a-f]{64}\b", made.stdout).group()


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_it_starts_on_demand_and_needs_no_gpu(rig):
    served = rig.serve("--driver", rig.home / "no-driver", "--store-limit", "1M")
    assert not store_process(served)
    client = Client(rig)
    assert (client("put a 5 600"), client("get a")) == (1, 5)
    assert_fails(client("put b 5 600"), FULL, "--store-limit")
    (process,) = store_process(served)
    client.say("wait 1")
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
    assert value in (acknowledged, acknowledged + 1) and reader("put other 1 1") == value + 1
    (snapshot,) = (rig.home / "new/folder/owner").iterdir()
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
    assert (alice("put w 1 1"), alice("snapshot")) == (1, 1)
    for key in bob_key, None:
        assert_fails(Client(rig, "../models", key=key)("get w"), NOT_FOUND, '"w"')
        assert_fails(Client(rig, "../models", "alice", key=key).opening, DENIED, "shared no space")

    assert alice("share bob 1") == 0
    bob = Client(rig, "../models", "alice", key=bob_key)
    assert bob("get w") == 1
    for line in "put w 2 1", "add w 1", "remove w", "snapshot", "join 0":
        assert_fails(bob(line), DENIED, "only for reading")
    assert (alice("share bob 2"), bob("put w 2 1"), alice("get w")) == (0, 2, 2)
    assert_fails(bob("share * 2"), DENIED, "only the key that owns")
    bob.say("wait 2")
    assert (alice("share owner 1"), alice("share bob 0")) == (0, 0)
    assert_fails(bob.hear(), DENIED, "no longer shared")
    assert_fails(bob("get w"), DENIED, "no longer shared")

    served.process.kill()
    rig.serve("--store-dir", rig.home / "store")
    assert Client(rig, "../models", "alice")("get w") == 1
    assert_fails(Client(rig, "../models", "alice", key=bob_key).opening, DENIED, "shared no space")
    names = [str(path.relative_to(rig.home)) for path in sorted(rig.home.rglob("*.s[ah]*"))]
    assert len(names) == 2 and all(re.fullmatch(r"store/[0-9a-f]{32}/[0-9a-f]{32}\.\w+", name) for name in names)


def test_revoking_a_key_ends_its_connections(rig):
    rig.serve()
    key = add_key(rig, "alice")
    alice, owner = Client(rig, key=key), Client(rig)
    assert alice("put w 1 1") == 1
    alice.say("wait 1")
    assert rig.cli("key", "revoke", "alice").returncode == 0
    assert_fails(alice.hear(), CLOSED, "has ended")
    assert Client(rig, key=key).opening[0] == REFUSED
    assert_fails(Client(rig, key=add_key(rig, "alice"))("get w"), NOT_FOUND, '"w"')
    assert owner("put w 1 1") == 1


def test_a_cut_off_snapshot_is_reported_and_left_alone(rig):
    served = rig.serve("--store-dir", rig.home / "store")
    client = Client(rig)
    assert (client("put w 1 8"), client("snapshot")) == (1, 1)
    served.process.kill()
    (snapshot,) = (rig.home / "store/owner").iterdir()
    whole = snapshot.read_bytes()
    os.truncate(snapshot, 4096)
    served = rig.serve("--store-dir", rig.home / "store")
    assert_fails(Client(rig).opening, DISK, snapshot.name)
    wait_until(lambda: snapshot.name in served.log.read_text())
    assert Client(rig, "another")("put w 1 1") == 1 and snapshot.stat().st_size == 4096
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
    """A link leads its snapshot to a folder that a worker alone may use."""
    folder, workers_own = rig.home / "store", rig.home / ".nv/outboard/owner"
    folder.mkdir()
    served = rig.serve("--store-dir", folder, *([] if is_confined else ["--unconfined"]))
    client = Client(rig)
    if "Without Landlock" in served.log.read_text():
        pytest.skip("this kernel has no Landlock")
    (folder / "owner").symlink_to(workers_own)
    assert client("put a 5 1") == 1
    if is_confined:
        assert_fails(client("snapshot"), DISK, "Permission denied")
        assert "Seccomp:\t2" in Path(f"/proc/{store_process(served)[0]}/status").read_text()
    else:
        assert client("snapshot") == 1
    assert any(workers_own.iterdir()) != is_confined
