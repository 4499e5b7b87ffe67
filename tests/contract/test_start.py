"""That a second start takes fewer round trips than the first, and gives the same answers."""

import struct

import pytest
from launchers import ThroughOutboard

PROGRAM = "a_start_like_a_frameworks"
REMEMBERED = ("cuLibrary", "cuModule", "cuKernel", "cuFunc", "cuLaunch", "cuOccupancy")


@pytest.fixture
def remote(build_dir, on_gpu, tmp_path):
    with ThroughOutboard(build_dir, on_gpu, tmp_path, {"XDG_CACHE_HOME": str(tmp_path / "cache")}) as launcher:
        yield launcher


def waits(remote):
    counts = remote.report["round_trips_by_function"]
    return {name: count for name, count in counts.items() if name.startswith(REMEMBERED)}


def answer_files(folder):
    return sorted(folder.rglob("answers/v1-*"))


def test_a_second_start_waits_for_no_code(direct, remote, contract):
    native = direct.check(contract, PROGRAM)
    assert remote.check(contract, PROGRAM) == native
    assert waits(remote)["cuLibraryGetKernel"] <= 3  # Of six, two of them different.
    assert waits(remote)["cuOccupancyMaxActiveClusters"] == 2, native
    done = remote.run(contract, PROGRAM)
    assert (done.stdout, done.stderr) == (native, "")
    assert sum(waits(remote).values()) <= 1, waits(remote)  # On a slow machine, one asks how full the device is.


def test_a_new_image_with_one_kernel_waits_only_to_load(remote, contract):
    remote.check(contract, PROGRAM)  # So that what every contract loads is known.
    remote.check(contract, "an_image_with_one_kernel_is_used_at_once")
    assert all("Load" in name for name in waits(remote)), waits(remote)


def test_contracts_hold_on_what_is_remembered(remote, contract):
    for name in (
        "a_refusal_comes_at_its_call_however_often_a_program_runs",
        "a_kernel_that_demands_its_block_refuses_another_at_the_call",
        "a_kernel_has_one_handle_however_it_is_found",
        "finding_a_kernel_does_not_wait_for_the_device",
    ) * 2:
        done = remote.run(contract, name)
        assert (done.returncode, done.stderr) == (0, ""), name


def test_a_damaged_file_costs_only_round_trips(remote, contract):
    wanted = remote.check(contract, PROGRAM)
    first = sum(waits(remote).values())
    (path,) = answer_files(remote.folder)
    whole = path.read_bytes()
    flips = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 9, 70, len(whole) // 2)]
    for damaged in [*flips, whole[:301], b"\xff" * 4096]:
        path.write_bytes(damaged)
        assert remote.check(contract, PROGRAM) == wanted
        assert 1 < sum(waits(remote).values()) <= first + 1
        assert remote.check(contract, PROGRAM) == wanted
        assert sum(waits(remote).values()) <= 1, "the file is whole again"


def check_word(seed, record):
    """ob_hash, for whole words."""
    value = 1
    for word in (seed, len(record), *struct.unpack(f"<{len(record) // 8}Q", record), 0):
        value = (value ^ word) * 0x9FB21C651E98DF25 % 2**64
        value ^= value >> 29
    return struct.pack("<Q", value | 1)


def test_a_description_that_no_longer_holds_stops_the_run_and_is_forgotten(remote, contract):
    wanted = remote.check(contract, PROGRAM)
    (path,) = answer_files(remote.folder)
    records, at = bytearray(path.read_bytes()), 0
    while (size := struct.unpack_from("<Q", records, at + 8)[0]) < 168:  # Only a description is so long.
        at += 24 + size + -size % 8
    end = at + 16 + size + -size % 8
    records[at + 16 + 168] ^= 8  # Its first parameter's offset.
    records[end : end + 8] = check_word(int(path.name.removeprefix("v1-"), 16), records[at:end])
    path.write_bytes(records)
    done = remote.run(contract, PROGRAM)
    assert done.returncode != 0
    assert "no longer describes fill" in done.stderr
    assert remote.check(contract, PROGRAM) == wanted


def test_without_the_cache_nothing_is_kept_or_used(remote, contract):
    remote.check(contract, PROGRAM, env={"OUTBOARD_NO_CACHE": "1"})
    assert not any(path.stat().st_size for path in answer_files(remote.folder))
    remote.check(contract, PROGRAM)
    remote.check(contract, PROGRAM, env={"OUTBOARD_NO_CACHE": "1"})
    assert waits(remote)["cuOccupancyMaxActiveClusters"] >= 2


def test_a_large_file_is_cut_to_its_newer_answers(remote, contract):
    wanted = remote.check(contract, PROGRAM)
    (path,) = answer_files(remote.folder)
    whole = path.read_bytes()
    path.write_bytes(whole * (1_500_000 // len(whole)))
    assert remote.check(contract, PROGRAM) == wanted
    assert sum(waits(remote).values()) <= 1
    assert path.stat().st_size <= 1 << 19


def test_other_settings_and_drivers_start_afresh(build_dir, on_gpu, tmp_path, contract):
    if on_gpu:
        pytest.skip("changes the driver's version")
    for files, (version, env) in enumerate([("13000", {}), ("13000", {"CUDA_FORCE_PTX_JIT": "1"}), ("13010", {})], 1):
        (tmp_path / "port").unlink(missing_ok=True)
        server_env = {"OUTBOARD_TEST_DRIVER_VERSION": version, "XDG_CACHE_HOME": str(tmp_path / "cache")}
        with ThroughOutboard(build_dir, on_gpu, tmp_path, server_env) as remote:
            remote.check(contract, PROGRAM, env=env)
            assert waits(remote)["cuOccupancyMaxActiveClusters"] >= 2
            assert len(answer_files(tmp_path)) == files


def test_blocks_of_one_size_take_few_round_trips(remote, contract):
    remote.check(contract, "blocks_of_one_size_are_each_an_allocation")
    assert remote.report["round_trips_by_function"]["cuMemAlloc_v2"] <= 10


@pytest.mark.parametrize(
    "name",
    [
        "spare_blocks_count_as_free_and_give_way",
        "spare_blocks_go_back_by_themselves",
        "nothing_is_loaded_ahead_on_a_full_device",
    ],
)
def test_memory_stays_truthful(remote, contract, name):
    if remote.on_gpu:
        pytest.skip("counts every byte of the device")
    remote.check(contract, name)
