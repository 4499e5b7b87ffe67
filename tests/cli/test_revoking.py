"""What goes with a key that leaves the list, and what a slip in the list must leave alone."""

import re
import shlex
import subprocess
import time
from pathlib import Path

import pytest
from cli_rig import OTHER_KEY, assert_one_line, wait_until
from shared_server import UNAVAILABLE, Lab
from test_keys import listed, write_list
from test_store_server import FULL, Client

REVOCATION_DELAY = 5
TYPOS = {
    "misspelt": ("[bob]\n", "[bob]\nmemroy = 1G\n"),
    "garbage": ("[bob]\n", "[bob]\n!!!\n"),
    "unclosed": ("[bob]", "[bob"),
    "unopened": ("[bob]", "bob]"),
    "version": ("version = 1", "version = l"),
    "above all": ("version = 1", "verison = 1"),
    "own entry": ("[ada]\n", "[ada]\nexpires = soon\n"),
    "own heading": ("[ada]", "[ada"),
}


def works(lab: Lab, key: str) -> bool:
    return lab.cli("status", env=lab.using(key)).returncode == 0


def caches(lab: Lab) -> set[str]:
    return {folder.name for folder in (lab.home / ".cache/outboard/content").glob("?" * 32)}


def use_cache(lab: Lab, key: str) -> str:
    before = caches(lab)
    lab.puppet(key).end()
    (made,) = caches(lab) - before
    return made


def without(text: str, name: str) -> str:
    return re.sub(rf"\[{name}\]\nkey = \w+\n", "", text)


@pytest.mark.parametrize("typo", TYPOS)
def test_a_typo_does_not_block_revoking_and_costs_no_other_key(lab: Lab, typo: str) -> None:
    for name in ("ada", "bob", "eve"):
        lab.add_key(name)
    lab.open()
    write_list(lab, lab.key_list.read_text().replace(*TYPOS[typo]))
    revoked = lab.cli("key", "revoke", "ada")
    assert revoked.returncode == 0
    assert ("still has a mistake" in revoked.stderr) != typo.startswith("own")
    assert [works(lab, name) for name in lab.keys] == [False, True, True]
    assert [key in lab.key_list.read_text() for key in lab.keys.values()] == [False, True, True]


def test_edits_beside_a_typo_take_effect(lab: Lab) -> None:
    for name in ("ada", "bob", "eve"):
        lab.add_key(name)
    lab.open()
    adas, bobs = lab.puppet("ada"), lab.puppet("bob")
    lab.keys["new"] = OTHER_KEY
    text = without(lab.key_list.read_text(), "ada").replace(*TYPOS["misspelt"])
    write_list(lab, text.replace(f"key = {lab.keys['eve']}", f"# key = {lab.keys['eve']}") + f"[new]\nkey={OTHER_KEY}")
    assert [works(lab, name) for name in lab.keys] == [False, True, False, True]
    wait_until(lambda: lab.logged("session 1 of ada ended"))
    assert (adas("info()"), bobs("hold(plain, MIB)")) == (UNAVAILABLE, None)
    assert lab.logged("stays as it was: ") == 1


def test_revoking_never_says_that_a_key_is_gone_while_it_works(lab: Lab) -> None:
    write_list(lab, f"[ada]\nkey = {OTHER_KEY}\n[bob]\nkey = {OTHER_KEY}\n")
    assert_one_line(lab.cli("key", "revoke", "ada"), "same key, which still works", status=2)
    write_list(lab, f"[ada]\nkey = {'ab' * 32}\nkey = {OTHER_KEY}\n")  # whose heading was lost?
    assert "now comments" in lab.cli("key", "revoke", "ada").stderr
    assert (listed(lab), lab.key_list.read_text()) == ([], f"# key = {OTHER_KEY}\n")
    later = f"version = 2\n[ada]\nkey = {OTHER_KEY}\n"
    write_list(lab, later)
    assert_one_line(lab.cli("key", "revoke", "ada"), "upgrade", status=2)
    assert lab.key_list.read_text() == later


def test_slips_destroy_nothing(lab: Lab) -> None:
    """Each on a server of its own, so that they share the wait."""
    slips = {
        "missing": lambda text, key: None,
        "empty": lambda text, key: "",
        "digit lost": lambda text, key: text.replace(key, key[:30] + key[31:]),
        "misspelt": lambda text, key: text.replace("key =", "kye ="),
        "heading lost": lambda text, key: text.replace("[ada]", ""),
        "not text": lambda text, key: text + "\0\0\0",
        "commented out": lambda text, key: text.replace("[ada]\nkey", "# [ada]\n# key"),
    }
    held = {}
    for name in slips:
        path = lab.key_file.with_name(f"{len(held)}.list")
        lab.add_key("ada", "--key-list", path)
        lab.open("--key-list", path)
        key, text = lab.keys["ada"], path.read_text()
        cache, puppet = use_cache(lab, "ada"), lab.puppet("ada")
        assert Client(lab, key=key)("put a 5 600") > 0
        held[name] = (lab.server, path, key, text, cache, puppet)
    for name, (_, path, key, text, _, _) in held.items():  # only now, since a list may be missing for just 30 s
        if (slipped := slips[name](text, key)) is None:
            path.unlink()
        else:
            path.write_text(slipped)
    time.sleep(REVOCATION_DELAY + 3)
    for name, (server, path, key, text, cache, puppet) in held.items():
        lab.environment["OUTBOARD_SERVER"], lab.keys["ada"] = server.address, key
        assert works(lab, "ada") == (name in ("misspelt", "heading lost", "not text")), name
        path.write_text(text)
        assert Client(lab, key=key)("get a") == 5, name
        assert cache in caches(lab), name
        assert puppet("hold(plain, MIB)") == (UNAVAILABLE if name == "commented out" else None), name


@pytest.mark.parametrize("way", ["by command", "by hand", "while stopped"])
def test_a_revoked_key_leaves_only_snapshots_and_the_way_to_remove_them(lab: Lab, way: str) -> None:
    store_dir = lab.home / "ada's store"
    for name in ("ada", "bob"):
        lab.add_key(name)
    lab.key_file.with_name("settings").write_text(f"[serve]\nstore-dir = {store_dir}\n")
    served = lab.open()
    adas, bobs = use_cache(lab, "ada"), use_cache(lab, "bob")
    for name in lab.keys:
        client = Client(lab, key=lab.keys[name])
        assert client("put a 5 600") > 0 and isinstance(client("snapshot"), int)
    if way == "while stopped":
        served.process.terminate()
        served.process.wait()
    if way == "by command":
        said = lab.cli("key", "revoke", "ada").stderr
    else:
        write_list(lab, without(lab.key_list.read_text(), "ada"))
        if way == "while stopped":
            lab.open()
        said = wait_until(lambda: lab.logged("rm -r") and lab.server.log.read_text())
    wait_until(lambda: caches(lab) & {adas, bobs} == {bobs})
    (command,) = re.findall(r"snapshots of 1 space .* to remove them: (.*)", said)
    assert Path(shlex.split(command)[2]) == store_dir / adas
    assert Client(lab, key=lab.keys["bob"])("get a") == 5
    subprocess.run(command, shell=True, check=True)
    assert not (store_dir / adas).exists()


def test_revoking_frees_the_store_for_others_whatever_typo_the_list_has(lab: Lab) -> None:
    lab.add_key("ada", "--store-memory", "unlimited")
    lab.add_key("bob")
    lab.open("--store-limit", "1M")
    owner = Client(lab)
    assert Client(lab, key=lab.keys["ada"])("put a 5 600") > 0 and owner("put a 5 600")[0] == FULL
    assert lab.status("ada")["keys"][0]["store_bytes"] >= 600 << 10
    write_list(lab, lab.key_list.read_text().replace(*TYPOS["garbage"]))
    assert lab.cli("key", "revoke", "ada").returncode == 0
    wait_until(lambda: isinstance(owner("put a 5 600"), int))
