"""A C file's types, constants and functions as the compiler sees them, read from its debug information."""

import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEFINITIONS = ["-D_GNU_SOURCE", '-DOB_VERSION_STRING=""']
COMPILE = ["cc", "-xc", "-std=gnu11", *DEFINITIONS, f"-I{ROOT / 'src'}", f"-I{ROOT / 'include'}", "-"]
ENTRY = re.compile(r" <(\d+)><(\w+)>: Abbrev Number: \d+ \(DW_TAG_(\w+)\)")
ATTRIBUTE = re.compile(r" +<\w+> +DW_AT_(\w+) *: (?:\(.*?\): )?(.*)")
QUALIFIERS = {"const_type": "const", "volatile_type": "volatile", "atomic_type": "_Atomic"}
RECORDS = ("structure_type", "union_type")


@dataclass
class Entry:
    tag: str
    attributes: dict = field(default_factory=dict)
    children: list = field(default_factory=list)
    type: "Entry | None" = None

    @property
    def name(self):
        return self.attributes.get("name", "")

    def number(self, attribute):
        return int(self.attributes.get(attribute, "0"), 0)


def read_entries(source):
    with tempfile.NamedTemporaryFile() as compiled:
        flags = ["-c", "-g", "-fno-eliminate-unused-debug-types", "-o", compiled.name]
        subprocess.run([*COMPILE, *flags], input=source, text=True, check=True)
        listing = subprocess.check_output(["readelf", "--debug-dump=info", compiled.name], text=True)
    entries, parents = {}, []
    for line in listing.splitlines():
        if found := ENTRY.match(line):
            entries[f"<0x{found[2]}>"] = entry = Entry(found[3])
            parents[int(found[1]) :] = [entry]
            if len(parents) > 1:
                parents[-2].children.append(entry)
        elif found := ATTRIBUTE.match(line):
            parents[-1].attributes[found[1]] = found[2].strip()
    for entry in entries.values():
        entry.type = entries[entry.attributes["type"]] if "type" in entry.attributes else None
    return list(entries.values())


def spell(type_):
    """Nearly as C would, but read from left to right, and with no parameter's name."""
    if type_ is None:
        return "void"
    if type_.tag == "pointer_type":
        return f"{spell(type_.type)} *".replace("* *", "**")
    if type_.tag in QUALIFIERS:
        return f"{spell(type_.type)} {QUALIFIERS[type_.tag]}"
    if type_.tag == "array_type":
        return spell(type_.type) + "".join(f"[{each.number('upper_bound') + 1}]" for each in type_.children)
    if type_.tag == "subroutine_type":
        return f"{spell(type_.type)} ({', '.join(spell(each.type) for each in type_.children)})"
    return type_.name


def bare(type_):
    while type_ is not None and type_.tag in ("typedef", *QUALIFIERS):
        type_ = type_.type
    return type_


def fields(record, prefix="", start=0):
    """The name, place and type of each field, with those of the records inside it."""
    for member in record.children:
        offset = start + member.number("data_member_location")
        if bare(member.type).tag in RECORDS:
            yield from fields(bare(member.type), f"{prefix}{member.name}." if member.name else prefix, offset)
        elif "bit_size" in member.attributes:
            bit = 8 * start + member.number("data_bit_offset")
            yield prefix + member.name, f"bit {bit}", f"{member.number('bit_size')} bits"
        else:
            yield prefix + member.name, offset, spell(member.type)


class Unit:
    """One source file, compiled. `functions` are the names whose signatures will be asked for."""

    def __init__(self, path, functions=()):
        self.source = f'#include "{path}"\n' + "".join(f"__typeof__({name}) *to_{name};\n" for name in functions)
        entries = read_entries(self.source)
        self.types = {each.name: each.type for each in entries if each.tag == "typedef"}
        untyped = (each for each in entries if each.tag == "structure_type" and each.name not in self.types)
        self.types |= {f"struct {each.name}": each for each in untyped}
        self.constants = {each.name: each.number("const_value") for each in entries if each.tag == "enumerator"}
        variables = {each.name: each.type for each in entries if each.tag == "variable"}
        self.signatures = {name: spell(variables[f"to_{name}"].type) for name in functions}

    def macros(self):
        listing = subprocess.run([*COMPILE, "-E", "-dM"], input=self.source, text=True, stdout=subprocess.PIPE).stdout
        return dict(re.findall(r"^#define (\w+)(.*)$", listing, re.MULTILINE))

    def describe(self, name, may_grow=False):
        """The facts about a type or a constant."""
        if name in self.constants:
            yield f"{name} = {self.constants[name]}"
            return
        type_ = self.types[name]
        if type_.tag not in (*RECORDS, "enumeration_type"):
            yield f"{name} is {spell(type_)}"
        elif "declaration" in type_.attributes:
            yield f"{name} is opaque"
        else:
            yield f"{name} may grow" if may_grow else f"{name} has {type_.number('byte_size')} bytes"
            for field_name, place, spelt in fields(type_) if type_.tag in RECORDS else ():
                yield f"{name}.{field_name} at {place}: {spelt}"
