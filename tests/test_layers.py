"""References point down the tables of layers in docs/internals/architecture.md, and no folder is too large."""

import posixpath
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
SEARCHED = ("src", "include")
MOST_SOURCES = 25


def read_rows():
    """The row of each folder, counted through all the tables. Only rows of folders with one parent are compared."""
    section = (ROOT / "docs/internals/architecture.md").read_text().partition("## Layout")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {folder: row for row, cell in enumerate(cells) for folder in re.findall(r"`(.*?)`", cell)}


ROWS = read_rows()
SOURCES = sorted({str(path.relative_to(ROOT)) for folder in ROWS for path in (ROOT / folder).rglob("*.[ch]")})


def layers_of(path):
    """The listed folders that hold it, outermost first, and last its place among its own folder's subfolders."""
    layers = sorted((folder for folder in ROWS if path.startswith(f"{folder}/")), key=len)
    return layers and [*layers, f"{layers[-1]}/*"]


def points_down(user, used):
    """System headers and generated ones are in no layer."""
    for own, other in zip(layers_of(user), layers_of(used), strict=False):
        if own != other:
            return ROWS.get(own, -1) < ROWS.get(other, -1)
    return True


def wrong_imports(path, text):
    for name in INCLUDE.findall(text):
        places = (posixpath.normpath(f"{folder}/{name}") for folder in (posixpath.dirname(path), *SEARCHED))
        if not points_down(path, next((place for place in places if (ROOT / place).is_file()), "")):
            yield f"{path} includes {name}"


def test_the_tables_have_every_folder_and_no_other():
    folders = {posixpath.dirname(str(path.relative_to(ROOT))) for path in (ROOT / "src").rglob("*.[ch]")}
    assert folders - set(ROWS) == set()
    assert [folder for folder in ROWS if not (ROOT / folder.removesuffix("/*")).is_dir()] == []


def test_no_folder_is_too_large():
    sizes = Counter(posixpath.dirname(source) for source in SOURCES if source.endswith(".c"))
    assert sizes and {folder: size for folder, size in sizes.items() if size > MOST_SOURCES} == {}


def test_imports_point_down():
    assert SOURCES
    assert [each for source in SOURCES for each in wrong_imports(source, (ROOT / source).read_text())] == []


@pytest.mark.parametrize("part", ["client", "server"])
def test_calls_point_down(part, build_dir, on_gpu):
    """A generated header declares every hand-written driver function, so includes do not show these."""
    if on_gpu:
        pytest.skip("a bundle has no object files")
    definers, uses = {}, []
    for source in (source for source in SOURCES if re.fullmatch(rf"src/{part}/(?!nvml|absent|preload).*\.c", source)):
        (built,) = (build_dir / "src" / part / "CMakeFiles").glob(f"*.dir/{source.removeprefix(f'src/{part}/')}.o")
        for kind, name in re.findall(r"([A-Z]) (ob_\w+)$", subprocess.check_output(["nm", built], text=True), re.M):
            if kind == "U":
                uses.append((source, name))
            else:
                definers[name] = source
    assert len(uses) > 500
    assert [use for use in uses if not points_down(use[0], definers.get(use[1], ""))] == []


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("src/base/log.c", '"link/link.h"'),
        ("src/base/log.c", "<link/link.h>"),
        ("src/base/log.c", '"../link/link.h"'),
        ("src/client/transfer/copy.c", '"server/worker/worker.h"'),
        ("src/client/session/ring.c", '"client/model/stream.h"'),
        ("src/link/tcp/tcp.c", '"link/link.h"'),
    ],
)
def test_an_import_upwards_or_sideways_is_found(path, name):
    assert list(wrong_imports(path, f"#include {name}\n"))
