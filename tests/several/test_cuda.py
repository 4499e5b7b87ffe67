"""CUDA programs on several servers."""

import re
import uuid
from pathlib import Path

import pytest
from launchers import environment_for

CONTRACTS = Path(__file__).parents[1] / "contract"
BETWEEN_SERVERS = re.findall(r"^SUBJECT\((servers_\w+)\)", (CONTRACTS / "several_servers.c").read_text(), re.M)
# Those that lean on what differs with several servers.
ORDINARY = [
    "a_captured_kernel_can_be_read_changed_and_cloned",
    "a_checkpoint_lock_holds_other_calls",
    "a_captured_allocation_is_copied_by_its_address_alone",
    "a_condition_picks_a_body",
    "a_forked_child_is_refused_and_disturbs_nothing",
    "a_graph_allocates_memory_for_its_nodes",
    "a_mapping_gives_back_its_handle",
    "an_allocation_handle_that_is_not_held_is_refused",
    "each_thread_has_a_stack_of_contexts",
    "every_version_of_a_function_is_its_exported_symbol",
    "little_works_before_init",
    "per_thread_variants_use_the_threads_stream",
    "the_capture_mode_belongs_to_each_thread",
    "the_primary_context_is_counted",
]


@pytest.mark.parametrize("name", [*BETWEEN_SERVERS, "peers_reach_each_other", "steps_round_a_ring_of_devices"])
def test_between_two_servers(pair, contract, name):
    assert pair.check(contract, name) == "ok\n"


@pytest.mark.parametrize(
    "name", ["servers_take_copies_from_many_threads", "servers_share_host_memory", "servers_share_libraries"]
)
def test_with_a_client_that_pauses_wherever_it_may(pair, contract, name):
    if b"libasan.so" not in pair.outboard.read_bytes():
        pytest.skip("only the sanitized client can")
    assert pair.check(contract, name, env={"OUTBOARD_TEST_PAUSES": "1"}) == "ok\n"


def test_a_copy_in_the_stream_of_a_third_server(serve, contract):
    assert serve({}, {}, {}).check(contract, "servers_copy_in_stream_order") == "ok\n"


def test_all_host_memory_is_tracked_on_every_server(pair, contract):
    name = "reach_host_memory_of_another_server_by_hidden_addresses"
    assert pair.check(contract, name, env={"OUTBOARD_TRACK_ALL_HOST_MEMORY": "1"}) == "ok\n"


def test_a_program_on_the_runtime(pair, build_dir):
    assert pair.check(build_dir / "tests/several/two_devices") == "ok\n"


@pytest.mark.usefixtures("plain_build")
def test_ordinary_contracts_hold_on_the_second_server(pair, contract):
    runs = {
        name: pair.run(contract, name, env=environment_for(name) | {"CUDA_VISIBLE_DEVICES": "1"}) for name in ORDINARY
    }
    failures = [
        f"{name}: exit status {done.returncode}\n{done.stderr}{done.stdout}"
        for name, done in runs.items()
        if (done.returncode, done.stdout) != (0, "ok\n")
    ]
    if failures:
        pytest.fail("".join(failures) + pair.server_log(), pytrace=False)


def test_copies_and_waits_between_servers_make_no_round_trip(pair, contract):
    reports = []
    for steps in (5, 25):
        pair.check(contract, "steps_round_a_ring_of_devices", env={"STEPS": str(steps)})
        reports.append(pair.report)
    short, long = reports
    assert long["round_trips"] - short["round_trips"] <= 4, reports
    assert long["bytes_received"] - short["bytes_received"] >= 20 * 2 * 16384, "the report adds up both sessions"


def test_what_cannot_work_is_refused_by_name_once(pair, contract):
    done = pair.run(contract, "try_what_servers_cannot_share")
    assert done.stdout == "ok\n", done.stderr
    refused = re.findall(r"outboard: (\w+).* is not supported between the GPUs of two servers", done.stderr)
    assert refused == ["cuEventRecord", "cuLaunchKernel", "capturing"]


@pytest.mark.usefixtures("plain_build")  # AddressSanitizer has these addresses
def test_a_limited_address_space(serve, contract):
    limited = ("sh", "-c", 'ulimit -v 67108864 && exec "$@"', "sh")
    assert serve({}, {}, real=False).check(*limited, contract, "servers_copy_in_stream_order") == "ok\n"


def test_visible_devices_select_from_the_joined_list(serve, contract):
    pair = serve(
        {"OUTBOARD_TEST_DEVICES": "2"}, {"OUTBOARD_TEST_DEVICES": "4", "CUDA_VISIBLE_DEVICES": "3,0"}, real=False
    )

    def listed(**env):
        result, *devices, _ = pair.check(contract, "list_devices", env=env).split()
        return [f"GPU-{uuid.UUID(device)}" for device in devices] if result == "0" else int(result)

    joined = listed()
    assert [name[4:6] for name in joined] == ["30", "31", "33", "30"]
    wanted = {
        "2": [2],
        "3,1,2": [3, 1, 2],
        "1,4,2": [1],
        f"{joined[2][:12]},{joined[0]}": [2, 0],  # two servers have the last one
        "GPU-3": 100,  # begins several names
        "": 100,
        "2,2": 101,
    }
    got = {value: listed(CUDA_VISIBLE_DEVICES=value) for value in wanted}
    assert got == {value: [joined[i] for i in at] if isinstance(at, list) else at for value, at in wanted.items()}


def test_the_oldest_driver_decides_the_version(serve):
    pair = serve({}, {"OUTBOARD_TEST_DRIVER_VERSION": "12080"}, real=False)
    done = pair.run(pair.build_dir / "tests/several/two_devices")
    assert done.returncode != 0
    assert f"the driver on {pair.members[1].address} supports only 12.8" in done.stderr


def test_a_checkpoint_parks_every_server(serve, contract):
    pair = serve({}, {}, real=False)
    name = "a_checkpoint_keeps_memory_and_finishes_work"
    assert pair.check(contract, name, env={"CUDA_VISIBLE_DEVICES": "1"}) == "ok\n"
    assert pair.members[1].server_log().count("is parked") == 2


def test_a_core_dump_comes_from_the_second_server(serve, contract, tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": "1", "DUMP_BY": "global", "DUMP_TO": str(tmp_path / "core"), "DUMP_GOES_ON": "1"}
    assert serve({}, {}, real=False).check(contract, "fault_with_a_core_dump", env=env) == "ok\n"
    assert (tmp_path / "core").read_bytes().startswith(b"\x7fELF")
