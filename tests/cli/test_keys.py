"""`outboard key`, the list of keys, and what a running server makes of it."""

import json
import os
import stat

import pytest
from cli_rig import OTHER_KEY, assert_one_line, is_gone, wait_until
from shared_server import GIB, UNAVAILABLE

LIST = f"""# the lab
version = 1

[ada]
key = {OTHER_KEY}
expires = 2999-01-31
gpus = 0,2
memory = 1.5GiB
sessions = 2
"""
ADA = {"name": "ada", "expires": "2999-01-31T23:59:59Z", "expired": False, "gpus": "0,2"}
ADA |= {"memory_limit_bytes": 3 * GIB // 2, "session_limit": 2}
ADA |= {"host_memory_limit_bytes": None, "host_memory_limit_is_default": True}
ADA |= {"store_limit_bytes": None, "store_limit_is_default": True}
UUIDS = [f"3{n}6f7574626f6172642d746573742d3{n}" for n in range(3)]


def listed(lab):
    return json.loads(lab.cli("key", "list", "--json").stdout)


def write_list(lab, content):
    lab.key_list.parent.mkdir(parents=True, exist_ok=True)
    draft = lab.key_list.with_name("draft")
    draft.write_bytes(content.encode() if isinstance(content, str) else content)
    draft.chmod(0o600)
    draft.replace(lab.key_list)


def test_keys_are_added_listed_and_revoked_and_comments_stay(lab):
    lab.add_key("Ada", "--expires", "2999-01-31", "--gpus", "0, 2", "--memory", "1.5g", "--sessions", "2")
    assert listed(lab) == [ADA]
    assert stat.S_IMODE(lab.key_list.stat().st_mode) == 0o600
    lab.key_list.write_text(lab.key_list.read_text() + "# visitors\n")
    lab.add_key("bob", "--expires", "30d")
    assert lab.keys["bob"] not in lab.cli("key", "list").stdout
    assert_one_line(lab.cli("key", "add", "ada"), "already", status=2)
    assert lab.cli("key", "revoke", "ADA").returncode == 0
    assert [key["name"] for key in listed(lab)] == ["bob"]
    assert "# visitors" in lab.key_list.read_text() and "[ada]" not in lab.key_list.read_text().lower()
    assert_one_line(lab.cli("key", "revoke", "ada"), "no key named ada", status=2)


def test_keys_that_are_added_at_once_are_all_kept(lab):
    adders = [lab.start(lab.outboard, "key", "add", f"user{n}") for n in range(8)]
    assert [adder.wait() for adder in adders] == [0] * 8
    assert len(listed(lab)) == 8


def test_bad_terms_are_named_and_change_nothing(lab):
    for arguments, phrase in [
        (["../x"], "cannot name a key"),
        (["owner"], "key file"),
        ([], "missing NAME"),
        (["a", "--memory", "8"], "--memory must be"),
        (["a", "--host-memory", "8"], "--host-memory must be"),
        (["a", "--store-memory", "0"], "--store-memory must be"),
        (["a", "--gpus", "0,,1"], "--gpus must be"),
        (["a", "--sessions", "0"], "--sessions must be"),
        (["a", "--expires", "2999-02-30"], "--expires must be"),
        (["a", "--expires", "30"], "30d"),
        (["a", "--expires", "2001-01-01"], "in the past"),
    ]:
        assert_one_line(lab.cli("key", "add", *arguments), phrase, status=2)
    assert not lab.key_list.exists()


def test_a_list_reads_the_same_however_it_was_saved(lab):
    for content in [
        LIST.replace("\n", "\r\n").encode("utf-8-sig"),
        LIST.encode("utf-16"),
        LIST.replace(" ", "\u00a0"),
        LIST.upper().replace("\n", " \t\n\n  ").rstrip(),
        LIST.replace("2999-01-31", "2999-02-01T01:59:59+02:00"),
    ]:
        write_list(lab, content)
        assert listed(lab) == [ADA]
        lab.add_key("bob")
        assert listed(lab)[0] == ADA


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (LIST.replace("memory", "memroy"), "line 8: unknown setting memroy; the nearest is memory"),
        (LIST.replace("version = 1", "version = 2"), "upgrade"),
        (LIST.replace("key =", "# key ="), "[ada] has no key"),
        (LIST.replace("key = ", "key = \u201c"), "the value starts with a curly quote"),
        (LIST + f"[bob]\nkey = {OTHER_KEY}\n", "the same key"),
        ("".join(f"[k{n}]\nkey = {n + 1:064x}\n" for n in range(101)), "more than 100 keys"),
    ],
    ids=["misspelt", "newer", "keyless", "curly", "twice", "full"],
)
def test_a_bad_list_is_explained_and_never_overwritten(lab, content, phrase):
    write_list(lab, content)
    for command in (["key", "add", "eve"], ["serve", "--listen", "127.0.0.1:0", "--driver", lab.driver]):
        assert_one_line(lab.cli(*command), phrase, status=2)
    assert lab.key_list.read_text() == content


@pytest.mark.parametrize("ending", ["was revoked", "has expired"])
def test_a_key_that_ends_takes_its_sessions_with_it_and_no_others(lab, ending):
    lab.open()
    lab.add_key("ada")
    puppet, owner = lab.puppet("ada"), lab.puppet()
    worker = lab.sessions("ada")[0]["worker_pid"]
    if ending == "was revoked":
        lab.cli("key", "revoke", "ada")
    else:
        write_list(lab, lab.key_list.read_text() + "expires = 2001-01-01\n")
    wait_until(lambda: is_gone(worker))
    assert puppet("info()") == UNAVAILABLE
    assert f"its key {ending}" in puppet.errors.read_text()
    assert owner("hold(plain, MIB)") is None
    refusal = "wrong key" if ending == "was revoked" else "the key has expired"
    assert_one_line(lab.cli("run", "true", env=lab.using("ada")), refusal)


def test_limits_on_host_memory_and_the_store_are_kept_and_listed(lab):
    lab.add_key("ada", "--host-memory", "1.5g", "--store-memory", "Unlimited")
    lab.add_key("bob", "--host-memory", "default", "--store-memory", str(GIB + 1))
    names = [f"{what}_limit_{part}" for what in ("host_memory", "store") for part in ("bytes", "is_default")]
    limits = [[key[name] for name in names] for key in listed(lab)]
    assert limits == [[3 * GIB // 2, False, None, False], [None, True, GIB + 1, False]]
    heading, ada, bob = lab.cli("key", "list").stdout.splitlines()
    assert "HOST MEMORY  STORE MEMORY" in heading and "1.5 GiB      unlimited" in ada and "default      1 GiB" in bob


def test_a_key_has_only_so_many_sessions(lab):
    lab.add_key("ada", "--sessions", "1")
    lab.open()
    first, second = lab.puppet("ada"), lab.puppet("ada", starts=False)
    assert len(first("nvml_view()")) == 1, "NVML takes no session"
    assert second("start()") is not None
    assert "limit of 1 session;" in second.errors.read_text()
    first.end()
    wait_until(lambda: lab.logged("session 1 of ada ended"))
    lab.puppet("ada")


def test_a_key_has_only_its_gpus_in_cuda_nvml_and_nvidia_smi(lab):
    program = lab.home / "server-bin/nvidia-smi"
    program.parent.mkdir()
    program.write_text('#!/bin/sh\necho "$@"\n')
    program.chmod(0o755)
    lab.add_key("ada", "--gpus", "2,GPU-316f7574")
    lab.add_key("bob", "--gpus", "7")
    lab.open(env={"OUTBOARD_TEST_DEVICES": "3", "PATH": f"{program.parent}:{os.defpath}"})

    puppet = lab.puppet("ada")
    assert puppet("uuids()") == UUIDS[1:]
    assert [(gpu["index"], gpu["uuid"]) for gpu in puppet("nvml_view()")] == list(enumerate(UUIDS[1:]))
    first_gpu = "GPU-306f7574-626f-6172-642d-746573742d30"
    assert puppet(f"nvml_codes(2, '{first_gpu}')") == [2, 6, 2], "an invalid argument, not found, and two near"
    assert lab.sessions()[0]["gpus"] == [1]
    assert lab.puppet("ada", env={"CUDA_VISIBLE_DEVICES": f"1,{first_gpu}"})("uuids()") == UUIDS[2:]

    def smi(*arguments):
        return lab.cli("run", "nvidia-smi", *arguments, env=lab.using("ada"))

    assert (smi("-q").stdout, smi("--id=2").stdout) == ("-q -i 1,2\n", "--id=2\n")
    for refused in (["-i", "1,0"], ["-i", "1", "-i", first_gpu], ["topo", "-m"]):
        assert_one_line(smi(*refused), "may use only", "1,2", status=2)
    assert_one_line(lab.cli("run", "true", env=lab.using("bob")), "none of the GPUs")
