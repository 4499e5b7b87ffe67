"""Imports point down the table of layers in docs/internals/architecture.md."""

import posixpath
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
SEARCHED = ("src", "include")


def read_depths():
    """The row of each folder in the table, from the top."""
    section = (ROOT / "docs/internals/architecture.md").read_text().partition("## Layout")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {folder: row for row, cell in enumerate(cells) for folder in re.findall(r"`(.*?)`", cell)}


DEPTHS = read_depths()


def layer_of(path):
    return next((folder for folder in DEPTHS if path.startswith(f"{folder}/")), None)


def wrong_imports(path, text):
    """System headers and generated ones are in no layer."""
    own = layer_of(path)
    for name in INCLUDE.findall(text):
        places = (posixpath.normpath(f"{folder}/{name}") for folder in (posixpath.dirname(path), *SEARCHED))
        other = layer_of(next((place for place in places if (ROOT / place).is_file()), ""))
        if other not in (None, own) and DEPTHS[other] <= DEPTHS[own]:
            yield f"{path} includes {name}"


def test_the_table_has_every_folder_and_no_other():
    folders = {f"src/{each.name}" for each in (ROOT / "src").iterdir() if each.is_dir()}
    assert folders <= set(DEPTHS)
    assert [folder for folder in DEPTHS if not (ROOT / folder).is_dir()] == []


def test_imports_point_down():
    sources = [source for folder in DEPTHS for source in (ROOT / folder).rglob("*.[ch]")]
    assert sources
    wrong = [each for source in sources for each in wrong_imports(str(source.relative_to(ROOT)), source.read_text())]
    assert wrong == []


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("src/base/log.c", '"link/fd.h"'),
        ("src/base/log.c", "<link/fd.h>"),
        ("src/base/log.c", '"../link/fd.h"'),
        ("src/client/transfer/copy.c", '"server/worker/worker.h"'),
    ],
)
def test_an_import_upwards_or_sideways_is_found(path, name):
    assert list(wrong_imports(path, f"#include {name}\n"))
