"""Has a build write one of everything that users store. test_stored.py says what must be read back from it."""

import lzma
import shutil
from pathlib import Path

import numpy as np

SAMPLES = Path(__file__).with_name("samples")
KEYS = {"owner": "0a" * 32, "ada": "ad" * 32, "bob": "b0" * 32}
PACKED_FROM = 64 << 10

SETTINGS = """\
# Written by hand, as docs/settings.md allows.
version = 1
key-file = ~/key
cache-dir = ~/cache

[serve]
grace = 8h
cache-limit = 1G
store-dir = ~/store

[store ls]
json = yes
"""
TENSORS = {
    "table": np.arange(12, dtype=np.float32).reshape(3, 4),
    "größe/名前": np.array([1, -2], np.int64),
    "scalar": np.array(True),
    "empty": np.zeros((0, 5), np.float16),
    "unknown to safetensors": np.array([1 + 2j], np.complex128),
}
SPLIT = {"large": np.repeat(np.arange(4, dtype=np.uint8), 1 << 18).reshape(4, -1)}
SPLIT |= {name: np.array([ord(name)], np.int32) for name in "abcdef"}  # each lives where its name says


def add_keys(lab):
    """With digits that nobody could take for a secret."""
    made = lab.serve().process
    made.terminate()
    made.wait()
    (lab.home / "key").write_text(lab.key_file.read_text().replace(lab.key_file.read_text().strip(), KEYS["owner"]))
    lab.add_key("ada", "--memory", "20GiB", "--sessions", "4", "--gpus", "0", "--expires", "2999-01-31")
    lab.add_key("bob")
    listed = lab.key_list.read_text()
    for name, digits in lab.keys.items():
        listed = listed.replace(digits, KEYS[name])
    (lab.home / "key.list").write_text(listed)


def store_tensors(lab, outboard, address):
    with outboard.Store(address, key=KEYS["owner"]) as store:
        store.put(TENSORS)
        store.put("trained", np.zeros(2, np.float32))
        store.send({"trained": np.full(2, 3, np.float32)}, outboard.Update.adagrad(1))
        store.snapshot()
    with outboard.Store(address, key=KEYS["ada"], space="lab notes") as store:
        store.put("table", TENSORS["table"])
        store.share("bob", "read")
        store.snapshot()
    assert lab.cli("store", "export", "exported.safetensors").returncode == 0
    halves = [lab.serve("--store-dir", f"split-{index}").address for index in range(2)]
    with outboard.Store(halves, key=KEYS["owner"]) as store:
        store.put(SPLIT)
        store.snapshot()


def write(lab, outboard, folder):
    add_keys(lab)
    (lab.home / "settings").write_text(SETTINGS)
    lab.environment["OUTBOARD_SETTINGS"] = "settings"
    store_tensors(lab, outboard, lab.serve().address)
    for name in ("key", "key.list", "settings", "exported.safetensors", "store", "split-0", "split-1"):
        for path in filter(Path.is_file, [lab.home / name, *(lab.home / name).rglob("*")]):
            copy, content = folder / path.relative_to(lab.home), path.read_bytes()
            copy.parent.mkdir(parents=True, exist_ok=True)
            if len(content) >= PACKED_FROM:
                copy, content = copy.with_name(f"{copy.name}.xz"), lzma.compress(content)
            copy.write_bytes(content)


def unpack(folder, home):
    shutil.copytree(folder, home, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for packed in list(home.rglob("*.xz")):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
        packed.unlink()
