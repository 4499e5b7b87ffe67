"""The subjects of addresses.c. Sanitizers have their own use for these addresses."""

import pytest

pytestmark = pytest.mark.usefixtures("plain_build")


@pytest.mark.parametrize(
    "name",
    [
        "ordinary_memory_lies_low",
        "the_address_space_is_limited",
        "there_are_42_address_bits",
        pytest.param("make_many_contexts_and_pools", marks=pytest.mark.whole_gpu),
    ],
)
def test_it_works(remote, contract, name):
    assert remote.check(contract, name) == "ok\n"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("there_are_39_address_bits", "has only 96 GiB of addresses for the GPU"),
        ("there_are_36_address_bits", "has no 32 GiB of addresses free in one piece"),
    ],
)
def test_what_cannot_work_names_its_cause(remote, contract, name, cause):
    done = remote.run(contract, name)
    assert done.stdout == "ok\n", done.stderr
    assert cause in done.stderr
