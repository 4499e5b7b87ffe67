"""Where cuda.h is silent, a subject prints what it sees, and Outboard must show the same as the driver does."""

import pytest
from launchers import ThroughOutboard


@pytest.mark.parametrize(
    "name",
    [
        "describe_listed_symbols",
        "describe_green_contexts",
        "describe_a_launch_on_several_devices",
        "describe_launch_bounds",
        "describe_the_log",
        "describe_tool_settings",
        "describe_host_pools_in_graphs",
        "describe_checkpoints_of_no_cuda_process",
    ],
)
def test_it_looks_the_same_through_outboard(direct, remote, build_dir, name):
    contract = build_dir / "tests/contract/contract"
    assert remote.check(contract, name) == direct.check(contract, name)


@pytest.mark.gpu
def test_nvidias_driver_refuses_retired_functions_too(direct, contract):
    printed = direct.check(contract, "describe_retired_functions")
    assert "cuProfilerInitialize: 801\n" in printed, printed
    assert "cuMemAlloc: 0\n" not in printed, printed


def test_a_notification_reaches_a_callback_that_may_call_cuda(build_dir, tmp_path):
    with ThroughOutboard(build_dir, False, tmp_path, {"OUTBOARD_TEST_OVER_BUDGET": "4096"}) as remote:
        printed = remote.check(build_dir / "tests/contract/contract", "await_a_notification")
    assert printed == "mine: 4096 bytes over; a query gives 0, unregistering 800\nok\n"
