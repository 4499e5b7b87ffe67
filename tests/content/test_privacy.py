"""What the caches leave on the server, and when it goes."""

import hashlib
import shutil
import subprocess
from pathlib import Path

import pytest
from content_rig import MIB, OVERHEAD, sealed, wait_until

ZEROS = f"zeros:0:{MIB}"


def jit_cache_of(entry):
    return Path((entry.parents[1] / "jit").read_text())


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_an_entry_is_encrypted_as_the_docs_say(server):
    server.fill(ZEROS, until=1)
    (entry,) = server.entries()
    assert (entry.name, entry.read_bytes()) == sealed(bytes(MIB))


def test_the_disk_has_neither_an_upload_nor_its_key(server):
    server.fill(ZEROS, f"module:1:{MIB}", until=2)
    digest = hashlib.sha256(bytes(MIB)).digest()
    for path in server.cache.rglob("*"):
        held = path.name.encode() + (path.read_bytes() if path.is_file() else b"")
        assert digest[:8] not in held and digest[:8].hex().encode() not in held
        assert b".version" not in held and (path.parent.name == "answers" or bytes(16) not in held)
    assert server.move(ZEROS, f"module:1:{MIB}", env={"OUTBOARD_NO_COMPRESSION": "1"}) < OVERHEAD


@pytest.mark.parametrize("settings", [{}, {"no_cache": "1"}, {"cache_as": "via"}])
def test_what_an_earlier_release_left_in_the_clear_is_removed(serve, tmp_path, monkeypatch, settings):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_CACHE_PATH", str(tmp_path / "chosen"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    key = "ab" * 16  # which no server has
    plain = [
        f"{cache}/content/{key}/v1/{name}" for cache in ("cache", ".cache/outboard") for name in ("c" * 64, "draft")
    ]
    plain += [f"{driver}/outboard/{name}/0/1/kernel" for driver in (".nv", "chosen") for name in (key, "owner")]
    others = [".nv/ComputeCache/index", ".nv/outboard-compiled/v1/usage", "cache/content/mine/v1/notes", "linked/file"]
    for name in plain + others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("weights")
    (tmp_path / f"cache/content/{key}/v1/link").symlink_to(tmp_path / "linked")
    server = serve(**settings)
    assert [name for name in plain + others if (tmp_path / name).exists()] == others
    assert server.server_log().count("kept uploads unencrypted") == 2


def test_the_drivers_cache_is_in_memory_outlasts_a_server_and_is_cleared(serve):
    server = serve()
    with server.pausing(ZEROS, "pause"):
        wait_until(server.entries)
        folder = jit_cache_of(server.entries()[0])
    kind = subprocess.run(["stat", "--file-system", "--format=%T", folder], capture_output=True, text=True, check=True)
    assert (kind.stdout, folder.stat().st_mode & 0o777) == ("tmpfs\n", 0o700)
    (folder / "kernel").write_text("compiled")
    server = serve()
    server.move(ZEROS)
    assert (jit_cache_of(server.entries()[0]) / "kernel").exists()
    assert server.cli("clear").returncode == 0
    assert not (folder / "kernel").exists()


def test_the_drivers_folder_stays_the_users_own_while_a_session_has_it(server):
    with server.pausing(ZEROS, "pause"):
        wait_until(server.entries)
        folder = jit_cache_of(server.entries()[0])
        (folder / "kernel").write_text("compiled")
        assert server.cli("clear").returncode == 0
        assert not any(folder.iterdir())


def test_a_note_that_names_another_folder_is_not_followed(server, tmp_path):
    server.fill(ZEROS, until=1)
    shutil.rmtree(jit_cache_of(server.entries()[0]))
    (precious := tmp_path / "precious").mkdir()
    (server.entries()[0].parents[1] / "jit").write_text(str(precious))
    assert server.cli("clear").returncode == 0
    assert precious.exists()


@pytest.mark.gpu
def test_nvidias_driver_compiles_in_a_confined_worker_and_keeps_that_in_memory(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    server = serve()
    server.fill("module:1:20000", until=1)
    folder = jit_cache_of(server.entries()[0])
    kept = [path for path in folder.rglob("*") if path.is_file() and path.name != "index"]
    assert kept, f"{list(folder.rglob('*'))}\n{server.server_log()}"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b".entry nothing" in path.read_bytes()]
