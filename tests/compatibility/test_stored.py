"""What each release stored opens in this one, and what a later one stores is refused and left as it is."""

import contextlib
import json
import re
import shutil

import pytest
from c_facts import ROOT
from cli_rig import assert_one_line
from shared_server import Lab

np = pytest.importorskip("numpy")
import stored_samples  # noqa: E402 (it needs NumPy)
from stored_samples import KEYS, SAMPLES, SPLIT, TENSORS  # noqa: E402

FRESH = "this build"


@pytest.fixture(scope="module")
def fresh(build_dir, outboard, tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    with contextlib.closing(Lab(build_dir, tmp_path_factory.mktemp("writer"), on_gpu=False)) as writer:
        stored_samples.write(writer, outboard, folder)
    return folder


@pytest.fixture(params=[*sorted(each.name for each in SAMPLES.glob("*")), FRESH])
def stocked(request, lab):
    """A home folder with all that one release stored."""
    stored_samples.unpack(
        request.getfixturevalue("fresh") if request.param == FRESH else SAMPLES / request.param, lab.home
    )
    lab.environment["OUTBOARD_SETTINGS"] = "settings"
    return lab


on_this_build = pytest.mark.parametrize("stocked", [FRESH], indirect=True)


def contents(folder):
    return {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def test_each_release_has_left_samples(fresh, lab, pytestconfig):
    own = SAMPLES / lab.cli("--version").stdout.split()[1]
    if pytestconfig.getoption("--add-pins", False) and not own.exists():
        shutil.copytree(fresh, own)
    releases = re.findall(r"^## (\d\S*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    missing = set(releases) - {each.name for each in SAMPLES.iterdir()} - {own.name}
    assert releases and not missing, "run `make pins` in a checkout of that release"


def assert_holds(store, tensors):
    for name, expected in tensors.items():
        np.testing.assert_array_equal(store.get(name), expected, strict=True)


def test_keys_and_settings_are_read(stocked):
    ada, bob = json.loads(stocked.cli("key", "list", "--json").stdout)
    terms = {"expires": "2999-01-31T23:59:59Z", "gpus": "0", "memory_limit_bytes": 20 << 30, "session_limit": 4}
    assert ada.items() >= ({"name": "ada"} | terms).items()
    assert bob.items() >= ({"name": "bob"} | dict.fromkeys(terms)).items()
    stocked.serve()
    for name, digits in KEYS.items():
        assert json.loads(stocked.cli("status", "--json", env={"OUTBOARD_KEY": digits}).stdout)["asked_by"] == name
    assert len(json.loads(stocked.cli("store", "ls").stdout)["tensors"]) == len(TENSORS) + 1


def test_snapshots_shares_and_exports_are_read(stocked, outboard):
    address = stocked.serve().address
    with outboard.Store(address, key=KEYS["owner"]) as store:
        assert_holds(store, TENSORS | {"trained": np.full(2, -1, np.float32)})
        assert store.usage().version == store.describe("table").version + 2
        store.send({"trained": np.full(2, 4, np.float32)}, outboard.Update.adagrad(5))  # 4 / sqrt(3 * 3 + 4 * 4)
        assert_holds(store, {"trained": np.full(2, -5, np.float32)})
    with outboard.Store(address, key=KEYS["bob"], owner="ada", space="lab notes") as store:
        assert_holds(store, {"table": TENSORS["table"]})
        with pytest.raises(outboard.DeniedError):
            store.remove("table")
    assert stocked.cli("store", "import", "exported.safetensors", "--space", "again").returncode == 0
    with outboard.Store(address, key=KEYS["owner"], space="again") as store:
        assert_holds(store, TENSORS)
    halves = [stocked.serve("--store-dir", f"split-{index}").address for index in range(2)]
    with outboard.Store(halves, key=KEYS["owner"]) as store:
        assert_holds(store, SPLIT)


def make_later(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    return path.read_bytes()


@on_this_build
@pytest.mark.parametrize(
    ("name", "old", "new", "advice", "commands"),
    [
        ("key", b"0a", b"outboard-key 2\n0a", "does not hold a key", ["serve", "status"]),
        ("key.list", b"version = 1", b"version = 2\nwhat!", "upgrade", ["serve", "key add cy", "key revoke ada"]),
        ("settings", b"version = 1", b"version = 2\nwhat!", "upgrade", ["serve", "status"]),
    ],
)
def test_a_later_file_stops_the_command(stocked, name, old, new, advice, commands):
    later = make_later(stocked.home / name, old, new)
    env = {"OUTBOARD_LISTEN": "127.0.0.1:0", "OUTBOARD_SERVER": f"unix://{stocked.home}/nobody"}
    for command in commands:
        assert_one_line(stocked.cli(*command.split(), env=env), name, advice, status=2)
    assert (stocked.home / name).read_bytes() == later


@on_this_build
@pytest.mark.parametrize(
    ("suffix", "old", "new"), [("safetensors", b'store":"1 ', b'store":"2 '), ("shares", b"shares 2", b"shares 3")]
)
def test_a_later_space_stays_shut_and_the_others_open(stocked, outboard, suffix, old, new):
    (path,) = stocked.home.glob(f"store/*/lab-*.{suffix}")
    make_later(path, old, new)
    before, address = contents(stocked.home / "store"), stocked.serve().address
    with pytest.raises(outboard.DiskError, match=rf"{path.name}: a later Outboard wrote it, in format [23].*upgrade"):
        outboard.Store(address, key=KEYS["ada"], space="lab notes")
    with outboard.Store(address, key=KEYS["owner"]) as store:
        assert_holds(store, TENSORS)
    assert contents(stocked.home / "store") == before
