import pytest


@pytest.fixture
def contract(build_dir):
    return build_dir / "tests/contract/contract"


@pytest.fixture
def extra_round_trips(contract):
    """How many more round trips a subject makes when it takes a hundred more steps."""

    def count(remote, name):
        counts = []
        for steps in (10, 110):
            remote.check(contract, name, env={"STEPS": str(steps)})
            counts.append(remote.report["round_trips"])
        return counts[1] - counts[0]

    return count
