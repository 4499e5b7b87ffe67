"""What boxes.c and tensor_maps.c cannot judge by themselves."""

import pytest

MADE_OF_OTHER_CALLS = [
    "rows_go_through_one_dimensional_arrays",
    "batches_copy_all_that_they_list",
    "batches_copy_compressed_blocks",
]
REFERENCES = "references_name_their_arrays"


@pytest.mark.parametrize("name", [*MADE_OF_OTHER_CALLS, pytest.param(REFERENCES, marks=pytest.mark.gpu)])
def test_through_outboard(remote, contract, name):
    assert remote.check(contract, name) == "ok\n"


@pytest.mark.gpu  # the test driver lacks these calls
@pytest.mark.parametrize("name", [*MADE_OF_OTHER_CALLS, REFERENCES])
def test_natively(direct, contract, name):
    assert direct.check(contract, name) == "ok\n"


@pytest.mark.gpu  # cuda.h does not say what an element of these formats is
def test_batches_of_unusual_formats_are_the_drivers_own(direct, remote, contract):
    native, got = (way.check(contract, "describe_batches_of_unusual_formats") for way in (direct, remote))
    if got != native:
        pytest.fail(f"native:\n{native}\nthrough Outboard:\n{got}", pytrace=False)


def test_tensor_maps_are_the_drivers_own(direct, remote, contract):
    native = direct.check(contract, "print_tensor_maps").splitlines()
    assert sum(": 0 " in line for line in native) > 80
    assert remote.check(contract, "print_tensor_maps").splitlines() == native


def test_host_layouts_get_the_drivers_verdict(direct, remote, contract):
    native, got = (way.check(contract, "print_verdicts_on_host_layouts") for way in (direct, remote))
    assert got == native, f"native:\n{native}\nthrough Outboard:\n{got}"
    # As NVIDIA's driver 580 judges them: 1 is CUDA_ERROR_INVALID_VALUE.
    assert [int(line.split()[-1]) for line in native.splitlines()[:-1]] == [0, 0, 1, 1, 1, 1, 0, 1, 1, 1], native


@pytest.mark.parametrize("name", ["steps_that_encode_tensor_maps", "steps_that_copy_boxes"])
def test_a_steady_state_makes_no_round_trip(remote, extra_round_trips, name):
    assert extra_round_trips(remote, name) <= 2
