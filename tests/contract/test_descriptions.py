"""Where cuda.h is silent, a subject prints what it sees, and Outboard must show the same as the driver does."""

import pytest


@pytest.mark.parametrize("name", ["describe_listed_symbols"])
def test_it_looks_the_same_through_outboard(direct, remote, build_dir, name):
    contract = build_dir / "tests/contract/contract"
    assert remote.check(contract, name) == direct.check(contract, name)
