"""include/outboard/*.h and the libraries behind them. test_struct_sizes.c shows that the structs can grow."""

import re
import subprocess

import pytest
from c_facts import ROOT, Unit, fields

HEADERS = sorted((ROOT / "include/outboard").glob("*.h"))
FUNCTION = re.compile(r"^(?!typedef)\w.*?\b(ob_\w+)\(", re.MULTILINE)
MADE_BY_THE_LIBRARY = {"ob_memory_event", "ob_arrival"}  # a program only ever reads them through a pointer


@pytest.fixture(scope="module")
def exports(build_dir):
    """Each symbol's library, by the name that programs ask the loader for, and its version there."""
    found = {}
    for library in build_dir.glob("lib/lib*.so"):
        listing = subprocess.check_output(["readelf", "--wide", "--dynamic", "--dyn-syms", library], text=True)
        soname = re.search(r"soname: \[(.*)\]", listing)[1]
        for name, version in re.findall(r" (?:GLOBAL|WEAK) +DEFAULT +\d+ (\w+)(\S*)$", listing, re.MULTILINE):
            found[name] = soname + version
    return found


@pytest.fixture(scope="module")
def unit(tmp_path_factory):
    everything = tmp_path_factory.mktemp("c") / "all.h"
    everything.write_text("".join(f'#include "{header}"\n' for header in HEADERS))
    return Unit(everything, [name for header in HEADERS for name in FUNCTION.findall(header.read_text())])


def begins_with_its_size(type_):
    return type_.tag == "structure_type" and any(each[:2] == ("struct_size", 0) for each in fields(type_))


def test_the_libraries_export_the_headers_and_nothing_else(unit, exports):
    assert set(exports) == set(unit.signatures)


def test_the_interface_is_as_pinned(unit, exports, hold):
    facts = [f"{name} in {exports.get(name)}: {signature}" for name, signature in unit.signatures.items()]
    facts += [f"{name} is a macro:{text}" for name, text in unit.macros().items() if name.startswith("OB_")]
    for name in filter(lambda name: name.lower().startswith("ob_"), [*unit.types, *unit.constants]):
        may_grow = name in MADE_BY_THE_LIBRARY or (name in unit.types and begins_with_its_size(unit.types[name]))
        facts += [fact for fact in unit.describe(name, may_grow) if ".reserved " not in fact]
    headers = {f"<outboard/{header.name}>": header.stem for header in HEADERS}
    hold("c", {fact: re.match(r"\w+", fact)[0] for fact in facts} | headers)


def test_each_struct_that_a_program_sizes_is_tried_at_other_sizes(unit):
    sized = {name for name, type_ in unit.types.items() if type_ and begins_with_its_size(type_)} - MADE_BY_THE_LIBRARY
    tried = re.findall(r"TRY_SIZES\((\w+), \d", (ROOT / "tests/compatibility/test_struct_sizes.c").read_text())
    assert sized == set(tried) >= {name for name in unit.types if re.fullmatch(r"ob_\w+_options", name)}


@pytest.mark.parametrize("compiler", [["cc", "-xc", "-std=c99"], ["c++", "-xc++", "-std=c++11"]], ids=["c", "c++"])
def test_each_header_stands_alone(compiler):
    flags = ["-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{ROOT / 'include'}"]
    for header in HEADERS:
        subprocess.run([*compiler, *flags, "-include", header, "/dev/null"], check=True)
