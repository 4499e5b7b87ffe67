import contextlib
import re
from pathlib import Path

import pytest
from c_facts import ROOT
from shared_server import Lab

PINNED = Path(__file__).with_name("pinned")


def pytest_addoption(parser):
    parser.addoption("--add-pins", action="store_true", help="record what this release promises")


@pytest.fixture(scope="session", autouse=True)
def _once(plain_test_driver):
    """What is pinned is the same in every build and on every driver."""


@pytest.fixture(scope="session")
def shown_names():
    """Each word and flag of the users' pages, and of the C headers that those send their readers to."""
    pages = [ROOT / "README.md", *(ROOT / "include/outboard").glob("*.h")]
    pages += [page for page in (ROOT / "docs").rglob("*.md") if page.parent.name != "internals"]
    return {word for page in pages for word in re.findall(r"(?=(--[\w-]+|\b\w+))", page.read_text())}


@pytest.fixture
def hold(pytestconfig, shown_names):
    """Fails if a line of a file in pinned/ is not among the facts. Each fact comes with the name that it is about:
    --add-pins adds those whose name the users' pages show, and never takes a line out."""

    def compare(file, facts):
        path, facts = PINNED / f"{file}.txt", dict(facts)
        pinned = set(path.read_text().splitlines())
        if lost := sorted(pinned - set(facts)):
            pytest.fail("\n    ".join([f"a release promised this, in {path.name}; put it back", *lost]), pytrace=False)
        if pytestconfig.getoption("--add-pins", False):
            pinned |= {fact for fact, name in facts.items() if name in shown_names}
            path.write_text("".join(f"{fact}\n" for fact in sorted(pinned)))

    return compare


@pytest.fixture
def lab(build_dir, tmp_path):
    with contextlib.closing(Lab(build_dir, tmp_path.resolve(), on_gpu=False)) as made:
        yield made
