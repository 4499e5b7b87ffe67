"""Reads prototypes and types from C headers, by way of the preprocessor."""

import re
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

QUALIFIERS = {"const", "struct", "union", "enum"}


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # as written, such as "const CUuuid *"

    @property
    def depth(self) -> int:
        """How many stars the type has."""
        return self.type.count("*")

    @property
    def base(self) -> str:
        """The type without stars or qualifiers."""
        return " ".join(word for word in re.findall(r"\w+", self.type) if word not in QUALIFIERS)

    @property
    def is_const(self) -> bool:
        return self.type.startswith("const ")

    @property
    def declaration(self) -> str:
        return f"{self.type}{'' if self.depth else ' '}{self.name}"


@dataclass(frozen=True)
class Prototype:
    name: str
    parameters: tuple[Parameter, ...]

    @property
    def declarations(self) -> list[str]:
        return [parameter.declaration for parameter in self.parameters]

    @property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]


def preprocess(compiler: str, includes: Iterable[str], flags: Iterable[str]) -> str:
    source = "".join(f"#include <{name}>\n" for name in includes)
    command = [compiler, "-E", "-P", "-x", "c", *flags, "-"]
    return subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout


def parse_parameter(text: str) -> Parameter:
    match = re.fullmatch(r"(.*?)(\w+)\s*(\[\w*\])?", text.strip(), re.DOTALL)
    if match is None:
        raise ValueError(f"cannot read the parameter {text!r}")
    written, name, brackets = match.groups()
    stars = "*" * (written.count("*") + bool(brackets))
    return Parameter(name, " ".join([*re.findall(r"\w+", written), stars]).strip())


def prototypes(text: str, result_type: str) -> dict[str, Prototype]:
    """Every function declared to return `result_type`, in the order of the text."""
    found = {}
    for name, listed in re.findall(rf"\b{result_type}\s+(\w+)\s*\(([^()]*)\)\s*;", text):
        parts = [] if listed.strip() in ("", "void") else listed.split(",")
        found[name] = Prototype(name, tuple(parse_parameter(part) for part in parts))
    return found


def handle_types(text: str) -> list[str]:
    """The names given to pointers to opaque structs."""
    return re.findall(r"typedef\s+struct\s+\w+\s*\*\s*(\w+)\s*;", text)


def statements(text: str) -> Iterator[str]:
    """The declarations at file level."""
    depth = start = 0
    for match in re.finditer(r"[{};]", text):
        depth += {"{": 1, "}": -1, ";": 0}[match.group()]
        if depth == 0 and match.group() == ";":
            yield text[start : match.start()].strip()
            start = match.end()
        elif depth == 0 and re.match(r"[^{]*\)\s*{", text[start : match.end()]):  # the body of an inline function
            start = match.end()


def enum_values(text: str, enum_name: str) -> list[str]:
    """The names in `typedef enum ... { } enum_name;`."""
    match = re.search(rf"{{([^{{}}]*)}}\s*{enum_name}\s*;", text)
    if match is None:
        raise ValueError(f"the headers have no enum {enum_name}")
    return re.findall(r"(?:^|,)\s*(\w+)", match.group(1))


def parse_members(body: str) -> list[Parameter]:
    members = []
    for statement in statements(body):
        statement = re.sub(r"\[[^\]]*\]", "", statement)
        nested = re.fullmatch(r"\w+[^{]*{(.*)}\s*(\w*)", statement, re.DOTALL)
        if nested is None:
            members.append(parse_parameter(statement))
        else:
            prefix = f"{nested[2]}." if nested[2] else ""
            members += [Parameter(prefix + inner.name, inner.type) for inner in parse_members(nested[1])]
    return members


def struct_members(text: str) -> dict[str, list[Parameter]]:
    """The members of each struct or union that has a typedef. An array counts as its element, and the members of a
    struct that is defined in place have dotted names."""
    found: dict[str, list[Parameter]] = {}
    for statement in statements(text):
        if defined := re.fullmatch(r"typedef\s+(?:struct|union)[^{]*{(.*)}([\w\s,]+)", statement, re.DOTALL):
            found.update(dict.fromkeys(re.findall(r"\w+", defined[2]), parse_members(defined[1])))
        elif (alias := re.fullmatch(r"typedef\s+(\w+)\s+(\w+)", statement)) and alias[1] in found:
            found[alias[2]] = found[alias[1]]
    return found
