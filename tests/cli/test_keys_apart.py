"""What one key has made is of no use to another, and goes when that key does."""

import json
import re
import signal
import sys
from pathlib import Path

import pytest
from cli_rig import wait_until

SLOW_LINK = {"OUTBOARD_TEST_LINK_RATE": "20000000"}


def test_only_the_key_that_exported_a_handle_can_open_it(any_lab, on_gpu):
    """Fabric handles need a daemon of NVIDIA's that few machines run."""
    lab, fabric = any_lab, [] if on_gpu else ["fabric"]
    lab.add_key("ada")
    lab.add_key("bob")
    lab.open(*([] if on_gpu else ["--driver", lab.build_dir / "tests/cli/libcli_curious_driver.so"]))
    sharer = [
        lab.outboard,
        "run",
        "--",
        *lab.launcher.foreign(sys.executable, "-B", Path(__file__).with_name("sharer.py")),
    ]
    exporter = lab.start(*sharer, "export", "handles", *fabric, env=lab.using("ada"))
    assert exporter.stdout.readline() == "ready\n", exporter.stderr.read()
    for key, result in [("bob", "error 1"), ("owner", "error 1"), ("ada", "opened")]:
        done = lab.finish(*sharer, "import", "handles", *fabric, env=lab.using(key))
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout) == dict.fromkeys(["memory", "event", "pool", "allocation", *fabric], result), key
        assert done.stderr.count("a shared GPU handle was refused") == (key != "ada")


def fill_caches(lab, key):
    """Returns the key's folder, and its driver's."""
    content = lab.home / ".cache/outboard/content"
    before = set(content.glob("*/v2/" + "?" * 64))
    mover = [lab.build_dir / "tests/content/mover", "noise:1:1048576", "pause"]
    program = lab.start(lab.outboard, "run", *mover, env=lab.using(key) | SLOW_LINK)
    (entry,) = wait_until(lambda: set(content.glob("*/v2/" + "?" * 64)) - before)
    drivers = Path((entry.parents[1] / "jit").read_text())
    (drivers / "kernel").write_text("compiled")
    assert program.communicate("\n")[0] == "paused\nok\n"
    return [entry.parents[1], drivers]


def stop(lab):
    lab.server.process.send_signal(signal.SIGINT)
    lab.server.process.wait()


def remove_from_list(lab, name):
    lab.key_list.write_text(re.sub(rf"\[{name}\][^[]*", "", lab.key_list.read_text()))


@pytest.mark.parametrize("way", ["revoked", "revoked with no server", "edited out", "edited out with no server"])
def test_a_key_that_goes_takes_its_caches_along(lab, way):
    lab.add_key("ada")
    lab.add_key("bob")
    lab.open(env=SLOW_LINK)
    adas, others = fill_caches(lab, "ada"), fill_caches(lab, "bob") + fill_caches(lab, "owner")
    wait_until(lambda: not lab.server.workers())
    if "no server" in way:
        stop(lab)
    if "revoked" in way:
        assert lab.cli("key", "revoke", "ada").returncode == 0
    else:
        remove_from_list(lab, "ada")
    if way == "edited out with no server":
        lab.open()
    wait_until(lambda: not any(folder.exists() for folder in adas))
    assert all(any(folder.iterdir()) for folder in others)
    assert lab.cli("cache", "clear").returncode == 0


def test_what_a_revoked_keys_last_worker_compiles_goes_too(lab):
    lab.add_key("ada")
    lab.open(env=SLOW_LINK)
    folder, drivers = fill_caches(lab, "ada")
    lab.puppet("ada")
    lab.server.process.send_signal(signal.SIGSTOP)
    assert lab.cli("key", "revoke", "ada").returncode == 0
    assert not list(folder.glob("*/*")) and not any(drivers.iterdir())
    (drivers / "kernel").write_text("compiled at the last moment")
    lab.server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: not folder.exists() and not drivers.exists())


def test_a_server_leaves_the_caches_of_another_and_removes_those_of_its_former_owner(lab):
    lab.add_key("ada")
    lab.open(env=SLOW_LINK)
    adas, owners = fill_caches(lab, "ada"), fill_caches(lab, "owner")
    stop(lab)
    assert lab.cli("key", "add", "cy", "--key-file", "other.key").returncode == 0
    lab.open("--key-file", "other.key")
    stop(lab)
    assert all(folder.exists() for folder in adas + owners)
    lab.key_file.unlink()
    lab.open()
    wait_until(lambda: not any(folder.exists() for folder in owners))
    assert all(folder.exists() for folder in adas)
    assert lab.cli("cache", "clear").returncode == 0
