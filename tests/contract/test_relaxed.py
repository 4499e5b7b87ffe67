"""Synchronizes that do not wait: `outboard run --relaxed`."""

import re
from pathlib import Path

import pytest

RELAXED = {"OUTBOARD_RELAXED": "1"}
SYNCHRONIZES = ("cuStreamSynchronize", "cuCtxSynchronize", "cuCtxSynchronize_v2", "cuEventSynchronize")
SOURCES = "".join(Path(__file__).with_name(f"{name}.c").read_text() for name in ("relaxed", "shortcuts"))


def waits(remote):
    return sum(remote.report["round_trips_by_function"].get(name, 0) for name in SYNCHRONIZES)


@pytest.mark.parametrize("name", re.findall(r"^CONTRACT\((\w+)\)", SOURCES, re.M))
def test_contracts_hold(remote, contract, name):
    assert remote.check(contract, name, env=RELAXED) == "ok\n"


@pytest.mark.parametrize(
    ("env", "least", "most"),
    [({}, 600, 1000), (RELAXED, 0, 60), (RELAXED | {"OUTBOARD_STRICT_SYNC": "1"}, 600, 1000)],
    ids=["plain", "relaxed", "strict"],
)
def test_only_relaxed_synchronizes_do_not_wait(remote, contract, env, least, most):
    """A few do, to keep the program from getting far ahead, and more of them on a loaded machine."""
    assert remote.check(contract, "steps_that_only_synchronize", env=env | {"STEPS": "300"}) == "ok\n"
    assert least <= waits(remote) <= most


@pytest.mark.parametrize(("size", "is_whole"), [("16", True), ("8", False)])
def test_memory_that_is_only_for_copies_gets_no_mirror(remote, contract, size, is_whole):
    remote.check(contract, "steps_beside_memory_that_is_only_for_copies", env=RELAXED | {"BYTES": size})
    assert (waits(remote) < 20) == is_whole


def test_a_program_gets_no_further_ahead_of_a_slow_gpu(remote, contract):
    """The first wait is at the 33rd step, and then there is one for each half second of work."""
    remote.check(contract, "steps_that_outrun_the_gpu", env=RELAXED | {"STEPS": "75"})
    assert 3 <= waits(remote) < 40


@pytest.mark.parametrize("env", [{}, {"READS": "1"}], ids=["exits", "reads"])
def test_a_fault_is_reported_later(remote, contract, env):
    result = remote.run(contract, "a_fault_behind_a_relaxed_synchronize", env=RELAXED | env)
    assert result.stdout == "ok\n" and "the GPU failed with CUDA_ERROR_ILLEGAL_ADDRESS" in result.stderr


def test_what_a_kernel_prints_is_not_lost(remote, contract):
    lines = remote.check(contract, "a_kernel_prints_just_before_the_exit", env=RELAXED).splitlines()
    assert sorted(lines) == ["kernel says 0", "kernel says 1", "ok"]
