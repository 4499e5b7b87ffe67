"""`outboard store`."""

import json
import os
import resource
import subprocess

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

WEIGHTS = {
    "embed.weight": np.arange(12, dtype=np.float32).reshape(3, 4),
    "mask": np.array([True, False, True]),
    "../steps": np.array(7),
    "none": np.zeros((0, 2), np.float16),
}


@pytest.fixture
def command(build_dir, environment, space, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0, **options):
        arguments = [build_dir / "bin/outboard", "store", *words, "--space", space]
        done = subprocess.run(arguments, env=environment, capture_output=True, **options)
        assert done.returncode == status, done.stderr
        return done.stderr.decode() if status else json.loads(done.stdout) if "--json" in words else done.stdout

    return run


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(got[name], value, strict=True)


def save_shards(folder):
    """Returns the index's map. The shards are links, as in Hugging Face's cache."""
    folder.mkdir()
    places = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(WEIGHTS)}
    for shard in set(places.values()):
        save_file({name: WEIGHTS[name] for name in WEIGHTS if places[name] == shard}, folder.parent / shard)
        (folder / shard).symlink_to(f"../{shard}")
    return places


def test_a_sharded_checkpoint_goes_in_as_one_version_and_comes_out_as_one_file(command, tmp_path):
    index = json.dumps({"metadata": {"total_size": 59}, "weight_map": save_shards(tmp_path / "model")}, indent=2)
    (tmp_path / "model/model.safetensors.index.json").write_text(index + "\n", "utf-8-sig", newline="\r\n")
    report = command("import", "model", "--prefix", "m/", "--json")
    first = report["version"]
    assert report == {"version": first, "count": 4, "bytes": 59, "saved": False}
    embed = {"name": "m/embed.weight", "dtype": "float32", "shape": [3, 4], "bytes": 48, "version": first}
    assert command("ls", "--json", "m/e") == {"version": first, "tensors": [embed]}
    assert command("ls", "m/e").decode().split()[5:] == [
        "m/embed.weight",
        "float32",
        "48",
        "B",
        str(first),
        "[3,",
        "4]",
    ]
    command("export", "out.safetensors", "--prefix", "m/")
    assert_same(load_file("out.safetensors"), WEIGHTS)
    assert command("rm", "m/mask", "m/none", "--json") == {"version": first + 1, "count": 2, "bytes": 3, "saved": False}
    assert {name for name, _ in safetensors.deserialize(command("export", "-"))} == {"m/embed.weight", "m/../steps"}


def test_fp4_is_paired_in_the_store_and_single_in_a_file(command, tmp_path):
    """safetensors' F4 counts values, and PyTorch's type counts pairs of them."""

    def forms():
        return {each["name"]: (each["dtype"], each["shape"]) for each in command("ls", "--json")["tensors"]}

    def in_file():
        return {
            name: (each["dtype"], each["shape"], each["data"])
            for name, each in safetensors.deserialize(command("export", "-"))
        }

    entries = {"even": ([2, 6], [0, 6]), "odd": ([2, 3], [6, 9])}
    header = json.dumps(
        {name: {"dtype": "F4", "shape": shape, "data_offsets": at} for name, (shape, at) in entries.items()}
    )
    (tmp_path / "in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode() + b"abcdefghi")
    command("import", "in.safetensors")
    command("put", "pairs", "-", "--dtype", "float4_e2m1fn_x2", input=b"jk")
    command("put", "singles", "-", "--dtype", "float4_e2m1fn", input=b"lm")
    expected = {
        "even": ("float4_e2m1fn_x2", [2, 3]),
        "odd": ("float4_e2m1fn", [2, 3]),
        "pairs": ("float4_e2m1fn_x2", [2]),
        "singles": ("float4_e2m1fn", [4]),
    }
    assert forms() == expected
    assert in_file() == {
        "even": ("F4", [2, 6], b"abcdef"),
        "odd": ("F4", [2, 3], b"ghi"),
        "pairs": ("F4", [4], b"jk"),
        "singles": ("F4", [4], b"lm"),
    }
    command("export", "out.safetensors")
    command("import", "out.safetensors")
    assert forms() == expected


def test_bad_checkpoints_are_refused_whole(command, tmp_path):
    places = save_shards(tmp_path / "model")
    shard = places["mask"]
    for cause, changes in [
        ("not in its folder", {"mask": f"../{shard}"}),
        ("not in its folder", {"mask": str(tmp_path / shard)}),
        ("No such file", {"mask": "missing.safetensors"}),
        ("lacks 'extra'", {"extra": shard}),
        ("does not list there", {"none": places["embed.weight"]}),
        ("no file name", {"mask": 1}),
    ]:
        (tmp_path / "model/index.json").write_text(json.dumps({"weight_map": places | changes}))
        assert cause in command("import", "model/index.json", status=1)
    for cause, content in [
        ("cut off", (tmp_path / shard).read_bytes()[:-1]),
        ("pickle", b"PK\3\4" + b"\10" * 100),
        ("Git LFS", b"version 1\noid sha256:0\n"),
        ("empty", b""),
    ]:
        (tmp_path / "bad").write_bytes(content)
        assert cause in command("import", "bad", status=1)
    assert "several checkpoints" in command("import", "model", status=1)
    assert command("ls", "--json") == {"version": 0, "tensors": []}


def test_npy_files_go_both_ways(command):
    for name, value in (WEIGHTS | {"z": np.array([1j, 2])}).items():
        np.save("in.npy", value)
        command("put", name, "in.npy")
        command("get", name, "out.NPY")
        assert_same({name: np.load("out.NPY")}, {name: value})
    for cause, value in [("pickles", np.array([{}])), ("row-major", np.ones((2, 3)).T), ("little", np.ones(1, ">f4"))]:
        np.save("in.npy", value)
        assert cause in command("put", "x", "in.npy", status=1)
    np.save("in.npy", np.ones(3))
    for size in (151, 100, 9, 6):
        os.truncate("in.npy", size)
        assert "cut off" in command("put", "x", "in.npy", status=1)


def test_raw_bytes_and_types_that_safetensors_lacks(command):
    data = bytes(range(32))
    command("put", "half", "-", "--dtype", "bfloat16", "--shape", "2,8", input=data)
    command("put", "wide", "-", "--dtype", "complex128", input=data)
    assert command("get", "half", "-") == data
    command("export", "all.safetensors")
    with open("all.safetensors", "rb") as file:
        found = dict(safetensors.deserialize(file.read()))
    assert found["half"] == {"dtype": "BF16", "shape": [2, 8], "data": data}
    command("import", "all.safetensors", "--prefix", "again.")
    listed = command("ls", "again.", "--json")["tensors"]
    assert [(each["dtype"], each["shape"]) for each in listed] == [("bfloat16", [2, 8]), ("complex128", [2])]
    assert "nearest is float32" in command("put", "x", "-", "--dtype", "flaot32", input=data, status=2)
    assert "take 12" in command("put", "x", "-", "--dtype", "float32", "--shape", "3", input=data, status=1)
    assert "cannot hold bfloat16" in command("get", "half", "x.npy", status=1)


def test_a_failed_write_leaves_the_old_file(command, tmp_path, server):
    (tmp_path / "old").write_text("precious")
    assert "no tensors" in command("export", "old", status=1)
    command("put", "x", "-", "--dtype", "uint8", input=bytes(1 << 16))
    assert "missing" in command("get", "missing", "old", status=1)

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert "too large" in command("export", "old", status=1, preexec_fn=limit_files)
    assert "is the key file" in command("export", server.folder / "key", status=1)
    assert os.listdir() == ["old"] and (tmp_path / "old").read_text() == "precious"


def test_mistakes_in_the_command(command):
    assert "nearest is store export" in command("exprot", status=2)
    assert "usage: outboard store put" in command("put", "name", status=2)
