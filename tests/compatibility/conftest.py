import contextlib
from pathlib import Path

import pytest
from shared_server import Lab

PINNED = Path(__file__).with_name("pinned")


def pytest_addoption(parser):
    parser.addoption("--add-pins", action="store_true", help="pin what is new, in place of failing on it")


@pytest.fixture(scope="session", autouse=True)
def _once(plain_test_driver):
    """What is pinned is the same in every build and on every driver."""


@pytest.fixture
def hold(pytestconfig):
    """Holds facts, a line each, to a file in pinned/. Nothing here ever takes a line out of one."""

    def compare(name, facts, cure="put it back: programs rely on it"):
        path = PINNED / f"{name}.txt"
        facts, pinned = set(facts), set(path.read_text().splitlines() if path.exists() else ())
        assert facts
        if lost := sorted(pinned - facts):
            pytest.fail("\n    ".join([f"{path.name} has what is no longer so; {cure}", *lost]), pytrace=False)
        if pytestconfig.getoption("--add-pins", False):
            path.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
        elif new := sorted(facts - pinned):
            pytest.fail("\n    ".join([f"{path.name} lacks these; `make pins` promises them", *new]), pytrace=False)

    return compare


@pytest.fixture
def lab(build_dir, tmp_path):
    with contextlib.closing(Lab(build_dir, tmp_path.resolve(), on_gpu=False)) as made:
        yield made
