"""What the store of `outboard serve` keeps across stops and crashes, and how its keys share it."""

import contextlib
import itertools
import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cli_rig import is_gone, wait_until
from store_rig import CLOSED, DENIED, FULL, NOT_FOUND, Client, add_key, assert_fails, resident_bytes, store_process

MIB = 1 << 20


@pytest.fixture
def serve(rig):
    return lambda *options: rig.serve("--store-dir", rig.home / "store", *options)


def crash(served):
    (process,) = store_process(served)
    os.kill(process, signal.SIGKILL)
    wait_until(lambda: is_gone(process))


def crash_store(served):
    deaths = served.log.read_text().count("store's process died")
    crash(served)
    wait_until(lambda: served.log.read_text().count("store's process died") > deaths)


def is_flagged(rig):
    return any(rig.home.glob("store/*/*.unsaved"))


@pytest.mark.parametrize("how", ["TERM", "INT", "TERM TERM", "HUP", "KILL", "all TERM"])
def test_every_way_of_stopping_saves_what_was_acknowledged(rig, serve, how):
    served = serve()
    if how == "TERM TERM":
        rig.hold_session(served, prefix=[rig.outboard, "run", "--"])
    client = Client(rig)
    client("put table 0 2048"), client("sync"), client("put gone 1 1")
    (process,) = store_process(served)
    client("remove gone")
    version = client("put w 7 1")
    for word in how.split():
        if word == "all":
            os.kill(process, signal.SIGTERM)
            continue
        served.process.send_signal(signal.Signals[f"SIG{word}"])
        if how == "TERM TERM":
            wait_until(lambda: "a second signal" in served.log.read_text())
    assert served.process.wait(60) == 0 or how in ("HUP", "KILL")
    serve()
    client = Client(rig)
    assert (client("get w"), client("get table"), client("wait 0"), client.warning()) == (7, 0, version, "")
    assert_fails(Client(rig)("get gone"), NOT_FOUND, "gone")


def test_in_a_drain_each_write_is_saved_before_its_reply(rig, serve):
    """Docker and Kubernetes kill the server when their patience ends, which may be before the drain's."""
    served = serve("--drain-timeout", "1h")
    rig.hold_session(served, prefix=[rig.outboard, "run", "--"])
    client = Client(rig)
    served.process.terminate()

    def is_saved_at_once():
        version = client("put w 5 1")
        return any(f'"1 {version} '.encode() in each.read_bytes() for each in rig.home.glob("store/*/*.safetensors"))

    wait_until(is_saved_at_once)
    for value in range(3):
        client(f"put w {value} 1")
    crash(served)
    served.process.kill()
    serve()
    assert Client(rig)("get w") == 2


def test_a_crash_loses_only_the_last_seconds_of_a_loop_and_says_so(rig, serve):
    served = serve("--store-save-within", "1s")
    client, acknowledged = Client(rig), []
    client("put table 0 4096")
    while len(acknowledged) < 2 or acknowledged[-1][0] - acknowledged[0][0] < 2:
        began = time.monotonic()
        acknowledged.append((began, client("add table 1 5"), time.monotonic()))
    crash_store(served)
    client = Client(rig)
    kept = client("wait 0")
    lost = [each for each in acknowledged if each[1] > kept]
    assert kept >= acknowledged[0][1]
    assert not lost or lost[-1][0] - lost[0][2] < 1
    assert client("put w 1 1") > acknowledged[-1][1]
    assert not lost or "may have lost its last writes" in client.warning()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_crash_amid_training_and_saving_leaves_one_whole_version(rig, serve, outboard):
    """Passes and new snapshots overlap with the updates. Step N adds to the rows that N picks."""
    np = pytest.importorskip("numpy")
    served, expected, steps = serve(), np.zeros((50_000, 16), np.int32), 0

    def rows_of(step):
        return np.random.default_rng(step).integers(len(expected), size=500)

    def train():
        ones = np.ones((500, 16), np.int32)
        with outboard.Store(served.address, key_file=rig.key_file) as store, contextlib.suppress(outboard.ClosedError):
            for step in itertools.count(steps):
                store.send({"table": outboard.Rows(rows_of(step), ones), "steps": np.array(1)}, outboard.Update.add())

    with outboard.Store(served.address, key_file=rig.key_file) as store:
        store.put({"table": expected, "steps": np.array(0)})
    for crash_number in range(4):
        with ThreadPoolExecutor(1) as pool, outboard.Store(served.address, key_file=rig.key_file) as store:
            trainer, synced = pool.submit(train), store.usage().version
            for _ in range(10 + 7 * crash_number):
                store.wait(synced + 2, timeout=60)
                acknowledged, synced = int(store.get("steps")), store.sync()
            crash_store(served)
            trainer.result()
        with outboard.Store(served.address, key_file=rig.key_file) as store:
            before, steps = steps, int(store.get("steps"))
            for step in range(before, steps):
                np.add.at(expected, rows_of(step), 1)
            assert steps >= acknowledged and (store.get("table") == expected).all()


def test_an_idle_space_is_saved_by_itself_and_no_loss_is_reported(rig, serve):
    served = serve("--store-save-within", "1s")
    Client(rig)("put w 3 1")
    wait_until(lambda: not is_flagged(rig))
    crash_store(served)
    client = Client(rig)
    assert (client("get w"), client.warning()) == (3, "")


def test_the_command_returns_once_it_is_on_disk_and_tells_of_a_loss(rig, serve):
    served = serve("--store-save-within", "1h")
    (rig.home / "bytes").write_bytes(b"abc")

    def store(*words):
        done = rig.cli("store", *words)
        assert done.returncode == 0, done.stderr
        return done

    def names_after_a_crash():
        crash_store(served)
        listed = store("ls", "--json")
        assert listed.stderr == ""
        return [each["name"] for each in json.loads(listed.stdout)["tensors"]]

    assert "is on the server's disk" in store("put", "a", "bytes", "--dtype", "uint8").stderr
    assert names_after_a_crash() == ["a"]
    store("export", "a.safetensors")
    assert json.loads(store("import", "a.safetensors", "--prefix", "b", "--json").stdout)["saved"] is True
    assert names_after_a_crash() == ["a", "ba"]
    store("rm", "a")
    assert names_after_a_crash() == ["ba"]

    Client(rig)("put unsaved 1 1")
    crash_store(served)
    listed = store("ls", "--json")
    assert json.loads(listed.stdout)["loss"] in listed.stderr and "may have lost" in listed.stderr
    assert "had not saved the last writes" in served.log.read_text()
    store("snapshot")
    assert store("ls").stderr == ""


def test_python_warns_of_a_loss(rig, serve, outboard):
    np = pytest.importorskip("numpy")
    served = serve("--store-save-within", "1h")
    with outboard.Store(served.address, key_file=rig.key_file) as store:
        kept = store.put("w", np.ones(1))
        assert (store.sync(), store.loss) == (kept, None)
        store.put("w", np.zeros(1))
        crash_store(served)
    with pytest.warns(outboard.LostWritesWarning, match="may have lost") as caught:
        store = outboard.Store(served.address, key_file=rig.key_file)
    with store:
        assert (store.loss, store.usage().version) == (str(caught[0].message), kept)


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_wait_across_restarts_misses_nothing(rig, serve, has_folder):
    start = (lambda: serve("--store-save-within", "1h")) if has_folder else rig.serve
    served, last_seen = start(), 0
    for ending in "store", "server", "clean", None:
        waiter, writer = Client(rig), Client(rig)
        waiter.say(f"wait {last_seen}")
        first = writer("put w 1 1")
        assert waiter.hear() == first > last_seen
        last_seen = [writer("put w 2 1") for _ in range(20)][-1]
        assert last_seen == first + 20
        if ending == "store":
            crash_store(served)
        elif ending is not None:
            if ending == "server":
                crash(served)
            served.process.send_signal(signal.SIGKILL if ending == "server" else signal.SIGTERM)
            served.process.wait(60)
            served = start()


def test_without_a_folder_users_are_told(rig):
    served = rig.serve()
    (rig.home / "bytes").write_bytes(b"abc")
    assert "in memory only" in rig.cli("store", "put", "a", "bytes", "--dtype", "uint8").stderr
    assert "its tensors end with the server" in served.log.read_text()
    crash_store(served)
    client = Client(rig)
    assert_fails(client("get a"), NOT_FOUND, "without --store-dir")
    assert "lost its tensors" in client.warning()
    assert Client(rig, "never written").warning() == ""
    Client(rig)("put a 1 1")
    assert Client(rig).warning() == ""


def set_limit(rig, name, size):
    listed = rig.key_file.with_name("key.list")
    text, count = re.subn(r"(?m)^store-memory = .*$", f"store-memory = {size}", listed.read_text())
    assert count == 1 and name in text
    listed.with_suffix(".new").write_text(text)
    listed.with_suffix(".new").chmod(0o600)
    listed.with_suffix(".new").rename(listed)


def test_one_key_cannot_fill_the_store_for_all(rig):
    rig.serve("--store-limit", "8M")
    greedy, other = add_key(rig, "greedy"), add_key(rig, "other")
    answers = [Client(rig, str(space), key=greedy)("put w 1 600") for space in range(5)]
    assert [isinstance(each, int) for each in answers] == [True] * 3 + [False] * 2
    assert_fails(answers[-1], FULL, f"its limit is {2 * MIB}")
    assert_fails(Client(rig, key=greedy)("put w 1 3000"), FULL, f"the key's limit in the store is {2 * MIB}")
    assert Client(rig, key=other)("put w 1 2000") > 0 and Client(rig)("put w 1 4000") > 0
    keys = {each["name"]: each for each in json.loads(rig.cli("status", "--json").stdout)["keys"]}
    assert (keys["greedy"]["store_limit_bytes"], keys["owner"]["store_limit_bytes"]) == (2 * MIB, 8 * MIB)
    assert 1800 << 10 < keys["greedy"]["store_bytes"] < 1810 << 10


def test_a_limit_changes_on_a_running_server_and_what_was_saved_still_opens(rig, serve):
    served = serve()
    key = add_key(rig, "ada", "--store-memory", "1M")
    ada = Client(rig, key=key)
    assert_fails(ada("put w 4 3000"), FULL, str(MIB))
    set_limit(rig, "ada", "4M")
    wait_until(lambda: ada("limit") == 4 * MIB)
    assert ada("put w 4 3000") > 0 and ada("put v 5 1") > 0
    set_limit(rig, "ada", "1M")
    wait_until(lambda: ada("limit") == MIB)
    assert_fails(ada("put u 1 1"), FULL, str(MIB))
    served.process.terminate()
    served.process.wait(60)
    serve()
    ada = Client(rig, key=key)
    assert (ada("get w"), ada("get v")) == (4, 5)
    assert ada("remove w") > 0
    wait_until(lambda: isinstance(ada("put u 1 1"), int))


@pytest.mark.parametrize("made", ["after the key", "before the key", "by the first release"])
def test_a_new_key_does_not_inherit_the_shares_of_its_name(rig, serve, made):
    def restart(as_first_release=False):
        served.process.terminate()
        served.process.wait(60)
        for shares in rig.home.glob("store/owner/*.shares") if as_first_release else ():
            shares.write_text("outboard-store-shares 1\nowner owner\nread bob\n")
        return serve()

    served = serve()
    first = add_key(rig, "bob") if made != "before the key" else None
    assert Client(rig)("share bob 1") == 0
    served = restart(made == "by the first release")
    key = first or add_key(rig, "bob")
    assert Client(rig, "default", "owner", key=key).opening == 0
    assert rig.cli("key", "revoke", "bob").returncode == 0
    key = add_key(rig, "bob")
    assert_fails(Client(rig, "default", "owner", key=key).opening, DENIED, "shared no space")
    served = restart()
    assert_fails(Client(rig, "default", "owner", key=key).opening, DENIED, "shared no space")
    assert Client(rig)("share bob 1") == 0 == Client(rig, "default", "owner", key=key).opening


def test_a_withdrawn_share_takes_its_pins_with_it(rig):
    rig.serve()
    owner, key = Client(rig), add_key(rig, "bob")
    owner("put w 1 1024"), owner("share bob 1")
    bob = Client(rig, "default", "owner", key=key)
    bob("pin"), owner("put w 2 1024")
    assert owner("bytes") > 2 * MIB
    owner("share bob 0")
    wait_until(lambda: owner("bytes") < 2 * MIB)


@pytest.mark.parametrize("has_folder", [False, True])
def test_revoking_a_key_frees_its_memory_after_saving_it(rig, serve, has_folder):
    served = serve("--store-save-within", "1h") if has_folder else rig.serve()
    key = add_key(rig, "ada")
    listed = rig.key_file.with_name("key.list")
    with_ada = listed.read_text()
    ada = Client(rig, key=key)
    ada("put w 4 65536"), ada("share owner 1")
    guest = Client(rig, "default", "ada")
    guest("pin")
    guest.say(f"wait {1 << 62}")
    (process,) = store_process(served)
    before = resident_bytes(process)
    assert rig.cli("key", "revoke", "ada").returncode == 0
    assert_fails(guest.hear(), CLOSED, "has ended")
    wait_until(lambda: resident_bytes(process) < before - 32 * MIB)
    assert_fails(Client(rig, "default", "ada").opening, DENIED, "shared no space")
    if has_folder:
        served.process.terminate()
        served.process.wait(60)
        served = serve()
        assert_fails(Client(rig, "default", "ada").opening, DENIED, "shared no space")
        assert resident_bytes(store_process(served)[0]) < before - 32 * MIB
    listed.write_text(with_ada)
    wait_until(lambda: Client(rig, key=key).opening == 0)
    if has_folder:
        assert Client(rig, "default", "ada")("get w") == 4
    else:
        assert_fails(Client(rig, key=key)("get w"), NOT_FOUND, '"w"')
