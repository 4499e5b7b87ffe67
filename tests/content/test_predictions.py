"""New code that is like code the driver has loaded costs no round trip, and the program sees what it sees natively."""

import struct
from collections.abc import Callable
from pathlib import Path

import pytest
from launchers import Direct, ThroughOutboard

BASIC = "fill,add,count,fold,nothing"
VARIED = "empty,mixed,aligned,large,shared,stack,registers,prints,bounded,small_clusters,fixed_clusters"
COMPRESSIONS = ("none", "speed", "default")
EACH_WAY = pytest.mark.parametrize("how", ["module", "library"])

Compare = Callable[..., int]


def images(build_dir: Path, name: str) -> list[Path]:
    return [build_dir / f"tests/content/{name}_kernels.{mode}.fatbin" for mode in COMPRESSIONS]


def cubin_in(path: Path) -> bytes:
    image = path.read_bytes()
    return image[image.index(b"\x7fELF") :]


def waits(remote: ThroughOutboard) -> int:
    counts = remote.report["round_trips_by_function"]
    return sum(
        count for name, count in counts.items() if name.startswith(("cuModule", "cuLibrary", "cuKernel", "cuFunc"))
    )


@pytest.fixture
def describer(build_dir: Path) -> Path:
    return build_dir / "tests/content/describer"


@pytest.fixture
def compare(direct: Direct, remote: ThroughOutboard, describer: Path) -> Compare:
    """Returns the round trips that the loads and look-ups took."""

    def run(*arguments: str | Path, env: dict[str, str] | None = None) -> int:
        native = direct.check(describer, *arguments)
        if "error 209" in native.splitlines()[0] + native.splitlines()[1]:
            pytest.skip("the images are for sm_90")
        assert remote.check(describer, *arguments, env=env) == native
        return waits(remote)

    return run


@EACH_WAY
@pytest.mark.parametrize(("name", "kernels"), [("basic", BASIC), pytest.param("varied", VARIED, marks=pytest.mark.gpu)])
def test_only_the_first_of_a_kind_is_waited_for(
    compare: Compare, build_dir: Path, tmp_path: Path, how: str, name: str, kernels: str
) -> None:
    files = images(build_dir, name)
    (tmp_path / "cubin").write_bytes(cubin_in(files[0]))
    forgetting = {"OUTBOARD_NO_CACHE": "1"}
    first = compare(how, kernels, files[0], env=forgetting)
    assert compare(how, kernels, *files, tmp_path / "cubin", env=forgetting) == first
    assert compare(how, kernels, *files, env=forgetting | {"OUTBOARD_STRICT_SYNC": "1"}) >= first + 2


@EACH_WAY
def test_the_server_remembers_what_was_borne_out(compare: Compare, build_dir: Path, how: str) -> None:
    plain, packed, _ = images(build_dir, "basic")
    first = compare(how, BASIC, plain)
    assert compare(how, BASIC, packed) == compare(how, BASIC, plain) < first


@EACH_WAY
def test_a_name_that_is_not_there_fails_at_the_call(compare: Compare, build_dir: Path, how: str) -> None:
    compare(how, f"{BASIC},absent,", *images(build_dir, "basic"))


def symbol_table(cubin: bytes) -> int:
    """Where the head of that section is."""
    return int(struct.unpack_from("<Q", cubin, 40)[0]) + 3 * 64


def first_symbol(cubin: bytes) -> int:
    return int(struct.unpack_from("<Q", cubin, symbol_table(cubin) + 24)[0]) + 24


# Where each goes, and what it puts there.
DAMAGES: dict[str, Callable[[bytes], tuple[int, bytes]]] = {
    "another machine": lambda cubin: (18, b"\x3e"),
    "a newer format": lambda cubin: (8, b"\x09"),
    "another GPU": lambda cubin: (49, b"\x50"),
    "no names": lambda cubin: (62, b"\0\0"),
    "no symbols": lambda cubin: (symbol_table(cubin) + 4, b"\x01"),
    "a symbol of no section": lambda cubin: (first_symbol(cubin) + 6, b"\x00\x10"),
    "a renamed kernel": lambda cubin: (cubin.index(b".text.fold"), b".text.mold"),
}


@EACH_WAY
@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_code_is_left_to_the_driver(
    direct: Direct, remote: ThroughOutboard, describer: Path, build_dir: Path, tmp_path: Path, how: str, damage: str
) -> None:
    good = images(build_dir, "basic")[0]
    at, changed = DAMAGES[damage](cubin := cubin_in(good))
    (tmp_path / "damaged").write_bytes(cubin[:at] + changed + cubin[at + len(changed) :])
    command = (describer, how, BASIC, good, tmp_path / "damaged")
    native = direct.run(*command)
    if native.returncode < 0:
        pytest.skip("it crashes the driver")
    forgetting = {"OUTBOARD_NO_CACHE": "1"}
    remote.check(*command[:-1], env=forgetting)
    undamaged = waits(remote)
    assert remote.run(*command, env=forgetting).stdout == native.stdout
    assert waits(remote) > undamaged


@EACH_WAY
def test_a_wrong_prediction_ends_one_session_and_is_not_made_again(
    build_dir: Path, tmp_path: Path, describer: Path, how: str
) -> None:
    plain, packed, _ = images(build_dir, "basic")
    with ThroughOutboard(build_dir, False, tmp_path, {"OUTBOARD_TEST_MISREAD": "fold"}) as server:
        server.check(describer, how, "add", plain)
        wrong = server.run(describer, how, "fold", packed)
        assert wrong.returncode != 0
        assert "describes fold otherwise than Outboard read" in wrong.stderr
        assert server.check(describer, how, "fold", packed) != wrong.stdout


@EACH_WAY
def test_nothing_is_predicted_for_a_driver_that_was_seen_to_differ(
    build_dir: Path, tmp_path: Path, describer: Path, how: str
) -> None:
    with ThroughOutboard(build_dir, False, tmp_path, {"OUTBOARD_TEST_MISREAD": "count"}) as server:
        shown = server.check(describer, how, BASIC, *images(build_dir, "basic"))
        assert len({line for line in shown.splitlines() if line.startswith("  count:")}) == 1
        assert waits(server) >= len(COMPRESSIONS) * len(BASIC.split(","))
