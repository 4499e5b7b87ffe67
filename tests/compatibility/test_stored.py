"""What each release stored opens in this one, and what a later one stores is refused and left as it is."""

import contextlib
import json
import re
import shutil
import struct

import pytest
from cli_rig import assert_one_line
from shared_server import Lab

np = pytest.importorskip("numpy")
import stored_samples  # noqa: E402 (it needs NumPy)
from stored_samples import KEYS, SAMPLES, SLOW_LINK, SPLIT, TENSORS, UPLOAD  # noqa: E402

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
    """But for the answers, which depend on the build, and are only ever read by the one that wrote them."""
    files = (each for each in folder.rglob("*") if each.is_file() and each.parent.name != "answers")
    return {str(each.relative_to(folder)): each.read_bytes() for each in files}


def test_what_this_build_writes_is_among_the_samples(fresh, lab, pytestconfig):
    """A put's mark is random, and versions come from the clock."""

    def without_marks(files):
        def unmark(found):
            return re.sub(rb"\d{12,}", b"N", found[1])

        header = rb'(?s)\A.{8}(.*?"outboard.store":.*?\}\}) *'
        return {name: re.sub(header, unmark, content) for name, content in files.items()}

    for sample in SAMPLES.glob("*"):
        stored_samples.unpack(sample, lab.home / sample.name)
    stored_samples.unpack(fresh, lab.home / FRESH)
    written = without_marks(contents(lab.home / FRESH))
    if not any(without_marks(contents(lab.home / sample.name)) == written for sample in SAMPLES.glob("*")):
        assert pytestconfig.getoption("--add-pins", False), "a stored format has changed; `make pins` adds samples"
        release = SAMPLES / lab.cli("--version").stdout.split()[1]
        assert not release.exists(), f"{release} stays as it is; raise the release's number"
        shutil.copytree(fresh, release)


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


def upload(lab):
    """Returns how many bytes it took."""
    lab.serve(env=SLOW_LINK)
    done = lab.cli("run", "--report", "report", lab.build_dir / "tests/content/mover", UPLOAD, env=SLOW_LINK)
    assert (done.stdout, done.stderr) == ("ok\n", "")
    return json.loads((lab.home / "report").read_text())["bytes_sent"]


def test_the_cache_is_read_and_its_answers_do_no_harm(stocked):
    (answers,) = stocked.home.glob("cache/content/*/answers/v1-" + "[0-9a-f]" * 16)
    rest = before = answers.read_bytes()
    while rest:
        _, length = struct.unpack_from("<QQ", rest)
        struct.unpack_from(f"<QQ{length + -length % 8}xQ", rest)
        rest = rest[24 + length + -length % 8 :]
    if plain := list(stocked.home.glob("cache/content/*/v1")):  # unencrypted, so it is deleted and filled again
        assert upload(stocked) > 1 << 20
        assert not plain[0].exists()
    else:
        (key,) = json.loads(stocked.cli("cache", "--json").stdout)["keys"]
        assert (key["name"], key["entries"]) == ("owner", 1)
        assert upload(stocked) < 100_000
    assert answers.read_bytes().startswith(before)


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


@on_this_build
def test_a_later_cache_is_neither_read_nor_changed(stocked):
    (folder,) = stocked.home.glob("cache/content/*")
    (answers,) = folder.glob("answers/*")
    entries, answers = (folder / "v2").rename(folder / "v3"), answers.rename(answers.with_name(f"v2{answers.name[2:]}"))
    before = contents(entries), answers.read_bytes()
    assert upload(stocked) > 1 << 20
    assert (contents(entries), answers.read_bytes()) == before
