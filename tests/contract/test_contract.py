"""The contracts in this folder's C files, on a driver directly and through Outboard."""

import re
import resource
from pathlib import Path

import pytest
from launchers import environment_for

SOURCES = "".join(path.read_text() for path in sorted(Path(__file__).parent.glob("*.c")))
# Memory and atomics shared with the processor, GPUDirect RDMA, dma-buf and graphics interop.
UNTRUE_FROM_AFAR = "18|86|88|89|100|101|147|110|116|117|118|124|146|114|135|138"
UNLIMITED_STACK = ("sh", "-c", 'ulimit -s unlimited && exec "$@"', "sh")

needs_unlimited_stack = pytest.mark.skipif(
    resource.getrlimit(resource.RLIMIT_STACK)[1] != resource.RLIM_INFINITY, reason="the stack has a hard limit"
)


@pytest.mark.parametrize("name", re.findall(r"^CONTRACT(?:_BEFORE_INIT)?\((\w+)\)", SOURCES, re.M))
def test_contract(each_way, contract, name):
    assert each_way.check(contract, name, env=environment_for(name)) == "ok\n"


@pytest.mark.parametrize("name", re.findall(r"^CONTRACT_OF_OUTBOARD\((\w+)\)", SOURCES, re.M))
def test_contract_of_outboard(remote, contract, name):
    assert remote.check(contract, name) == "ok\n"


def test_devices_look_the_same_through_outboard(direct, remote, contract):
    remotely, directly = (way.check(contract, "describe_devices") for way in (remote, direct))
    assert remotely == re.sub(rf"^(attribute ({UNTRUE_FROM_AFAR})): \d+", r"\1: 0", directly, flags=re.M)


@needs_unlimited_stack
@pytest.mark.parametrize("name", ["pinned_copies_of_many_sizes", "threads_work_side_by_side"])
def test_an_unlimited_stack(each_way, contract, name):
    assert each_way.check(*UNLIMITED_STACK, contract, name) == "ok\n"


@pytest.mark.parametrize(
    "prefix", [pytest.param((), id="plain"), pytest.param(UNLIMITED_STACK, id="unlimited", marks=needs_unlimited_stack)]
)
def test_a_program_with_the_static_runtime(remote, build_dir, on_gpu, prefix):
    device, verdict = remote.check(*prefix, build_dir / "examples/saxpy").splitlines()
    assert ("test driver" in device) != on_gpu
    assert verdict == "16384 of 16384 results are right after 100 launches"


def test_a_fault_touches_no_other_session(remote, contract):
    assert remote.check(contract, "a_fault_is_sticky") == "ok\n"
    assert remote.check(contract, "launches_carry_their_shape_and_parameters") == "ok\n"


@pytest.mark.parametrize(
    ("name", "waits"),
    [
        ("steps_that_never_wait", 0),
        ("steps_that_read_a_pageable_result", 1),
        ("steps_that_read_a_pinned_result", 1),
        ("steps_that_synchronize_twice", 1),
        ("steps_that_synchronize_after_an_upload_too", 1),
    ],
)
def test_a_step_makes_no_more_round_trips_than_it_waits(remote, contract, name, waits):
    few, extra = 10, 100
    reports = []
    for steps in (few, few + extra):
        remote.check(contract, name, env={"STEPS": str(steps)})
        reports.append(remote.report)
    short, long = reports
    assert long["calls"] - short["calls"] >= 300 * extra
    # A wait for work that is already known to be done is free, so either run may come out a few lower.
    slack = few * waits + 2
    assert long["round_trips"] - short["round_trips"] <= waits * extra + slack, reports
