"""The round trips of the allocations and frees in headroom.c."""

import pytest
from launchers import ThroughOutboard


def memory_round_trips(remote):
    counted = remote.report["round_trips_by_function"]
    return {name: trips for name, trips in counted.items() if name.startswith(("cuMem", "cuPointer")) and trips}


@pytest.mark.parametrize("name", ["a_segment_of_four_gibibytes_comes_and_goes", "many_small_mappings_come_and_go"])
def test_virtual_memory_takes_few_round_trips(remote, contract, name):
    remote.check(contract, name)
    trips = memory_round_trips(remote)
    assert sum(trips.values()) <= 12, trips


@pytest.mark.parametrize(
    "name",
    [
        "headroom_counts_as_free_and_gives_way",
        "headroom_is_there_when_the_device_is_full",
        "memory_runs_out_at_the_call_that_lacks_it",
    ],
)
def test_headroom_does_not_show(remote, contract, name):
    if remote.on_gpu:
        pytest.skip("counts every byte of the device")
    remote.check(contract, name)


def test_blocks_of_mixed_sizes_take_few_round_trips(remote, contract, slow_down):
    slow_down(5, 1000)
    remote.check(contract, "blocks_of_mixed_sizes_are_each_what_was_asked_for")
    trips = memory_round_trips(remote)
    assert trips["cuMemAlloc_v2"] <= 16 and trips["cuMemFree_v2"] <= 2, trips


def test_scratch_blocks_take_few_round_trips(remote, contract):
    remote.check(contract, "scratch_blocks_come_and_go")
    trips = memory_round_trips(remote)
    assert sum(trips.values()) <= 20, trips


@pytest.fixture
def packing(build_dir, on_gpu, tmp_path):
    """A server whose test driver uses the gaps among its addresses, as NVIDIA's does."""
    launcher = ThroughOutboard(build_dir, on_gpu, tmp_path)
    launcher.test_driver = build_dir / "test-driver/packing/libcuda.so.1"
    with launcher:
        yield launcher


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("large_blocks_of_new_sizes_are_each_what_was_asked_for", 5),
        ("blocks_of_gibibytes_come_and_go", 10),
        ("large_blocks_beside_gaps_wait_for_no_stream", 14),
        ("threads_allocate_and_free_large_blocks_at_once", 120),
    ],
)
def test_large_blocks_take_few_round_trips(packing, contract, name, most):
    packing.check(contract, name, env={"OUTBOARD_TEST_RUNWAY": "1"})
    assert memory_round_trips(packing)["cuMemAlloc_v2"] <= most


def test_a_distant_server_gives_a_runway(remote, contract, slow_down):
    slow_down(5, 1000)
    remote.check(contract, "large_blocks_of_new_sizes_are_each_what_was_asked_for")
    assert memory_round_trips(remote)["cuMemAlloc_v2"] <= 5


@pytest.mark.whole_gpu
def test_large_blocks_run_out_at_the_call_that_lacks_memory(remote, contract):
    remote.check(contract, "large_blocks_run_out_at_the_call_that_lacks_memory", env={"OUTBOARD_TEST_RUNWAY": "1"})
    assert memory_round_trips(remote)["cuMemAlloc_v2"] <= 80
