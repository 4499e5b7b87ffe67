"""Of a fat binary only what the GPU may use crosses the link, and the program sees what it sees natively."""

import random
import struct
from pathlib import Path

import pytest
from content_rig import MIB, OVERHEAD

PTX, CUBIN = 1, 2
NO_CACHE = {"OUTBOARD_NO_CACHE": "1"}


def real_entries(build_dir: Path) -> dict[tuple[int, int], bytes]:
    """By kind and architecture."""
    rest, entries = (build_dir / "tests/content/fat_kernel.fatbin").read_bytes()[16:], {}
    while rest:
        kind, head_size, size, architecture = struct.unpack_from("<H2xIQ12xI", rest)
        entries[kind, architecture], rest = rest[: head_size + size], rest[head_size + size :]
    return entries


def ballast(kind: int, architecture: int) -> bytes:
    """An entry of 1 MiB that no driver chooses, and that does not compress."""
    head = struct.pack("<HHIQ8xHHI8xQ16x", kind, 0x101, 64, MIB, 8, 1, architecture, 0x11)
    return head + random.Random(kind * 1000 + architecture).randbytes(MIB)


def write(path: Path, *entries: bytes) -> Path:
    path.write_bytes(struct.pack("<IHHQ", 0xBA55ED50, 1, 16, sum(map(len, entries))) + b"".join(entries))
    return path


@pytest.fixture
def entries(build_dir):
    return real_entries(build_dir)


@pytest.fixture
def library(entries, tmp_path):
    """Three MiB of ballast, of which sm_90 could compile one."""
    return write(tmp_path / "library", ballast(CUBIN, 60), ballast(PTX, 50), *entries.values(), ballast(CUBIN, 120))


@pytest.fixture
def mebibytes_sent(direct, build_dir):
    def run(server, *arguments, env=None, native_env=None, may_fail=False):
        loader = build_dir / "tests/content/fat_loader"
        native = direct.check(loader, *arguments, env=env or native_env)
        assert server.check(loader, *arguments, env=NO_CACHE | (env or {})) == native
        assert "result" in native or may_fail
        if not native.startswith("sm_90\n"):
            pytest.skip("the sizes are those for sm_90")
        whole, rest = divmod(server.report["bytes_sent"], MIB)
        assert rest < OVERHEAD
        return whole

    return run


@pytest.mark.parametrize(("how", "sent"), [("module", 0), ("library", 0), ("link", 1), ("target", 3)])
def test_only_what_may_be_chosen_crosses(server, mebibytes_sent, library, how, sent):
    assert mebibytes_sent(server, how, library, may_fail=how == "link") == sent


def test_ptx_crosses_where_no_cubin_fits(server, mebibytes_sent, entries, tmp_path):
    image = write(tmp_path / "ptx", ballast(CUBIN, 80), entries[PTX, 75], ballast(PTX, 120))
    assert mebibytes_sent(server, "module", image) == 0


def test_ptx_crosses_where_either_end_forces_compiling(serve, mebibytes_sent, library):
    forced = {"CUDA_FORCE_PTX_JIT": "1"}
    assert mebibytes_sent(serve(), "module", library, env=forced) == 1
    assert mebibytes_sent(serve(server_env=forced), "module", library, native_env=forced) == 1


@pytest.mark.parametrize("how", ["module", "library"])
def test_an_image_that_nothing_fits_fails_as_it_does_natively(server, mebibytes_sent, entries, tmp_path, how):
    image = write(tmp_path / "unfit", ballast(CUBIN, 60), entries[CUBIN, 75])
    assert mebibytes_sent(server, how, image, may_fail=True) == 0


def test_what_a_module_was_linked_from_crosses_only_if_it_may_be_linked_again(
    server, mebibytes_sent, entries, library, tmp_path
):
    assert mebibytes_sent(server, "library", library, library) == 0
    assert mebibytes_sent(server, "module", library, library, may_fail=True) == 1  # NVIDIA's driver refuses this
    assert mebibytes_sent(server, "library", write(tmp_path / "ptx", entries[PTX, 75]), library) == 1


def test_an_unknown_entry_keeps_the_image_whole(server, mebibytes_sent, entries, tmp_path):
    image = write(tmp_path / "unknown", ballast(CUBIN, 60), *entries.values(), ballast(0x4000, 120))
    assert mebibytes_sent(server, "library", image, may_fail=True) == 2


@pytest.mark.parametrize("how", ["module", "link"])
def test_an_uncompressed_entry_is_compressed(server, mebibytes_sent, entries, tmp_path, how):
    plain = ballast(PTX, 50)[:64] + b"// text\n" * (MIB // 8)
    assert mebibytes_sent(server, how, write(tmp_path / "plain", plain, entries[PTX, 75]), may_fail=how == "link") == 0
