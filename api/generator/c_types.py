"""The structure of the types that C headers define."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from . import headers

NOISE = r"__attribute__\s*\(\((?:[^()]|\([^()]*\))*\)\)|_Alignas\s*\([^()]*\)|\b(?:const|volatile|__extension__)\b"


@dataclass(frozen=True)
class Enum:
    names: tuple[str, ...]


@dataclass(frozen=True)
class Record:
    is_union: bool
    members: tuple["Declaration", ...]


@dataclass(frozen=True)
class Declaration:
    """A member, a parameter or a typedef. A struct or union that has no name of its own has an empty one."""

    name: str
    type: str | Record | Enum
    depth: int = 0  # how many stars it has; a pointer to a function has one
    bounds: tuple[str, ...] = ()  # of an array, or the width of a bit-field


def parse(statement: str) -> Iterator[Declaration]:
    base: str | Record | Enum
    if defined := re.fullmatch(r"\s*(struct|union|enum)[^{]*{(.*)}(.*)", statement, re.DOTALL):
        keyword, body, declarators = defined.groups()
        if keyword == "enum":
            base = Enum(tuple(re.findall(r"(?:^|,)\s*(\w+)", body)))
        else:
            base = Record(keyword == "union", tuple(each for line in headers.statements(body) for each in parse(line)))
    elif function := re.search(r"\(\s*\*\s*(\w+)\s*\)\s*\(", statement):
        base, declarators = "void", f"*{function[1]}"
    elif plain := re.fullmatch(r"([\w\s]+?)\b([\s*]+\w+\s*(?:[,:[].*)?)", statement.strip(), re.DOTALL):
        base, declarators = " ".join(plain[1].split()), plain[2]
    else:
        return
    for declarator in declarators.split(","):
        name = "".join(re.findall(r"^[\s*]*(\w+)", declarator))
        bounds = tuple(size or width for size, width in re.findall(r"\[([^\]]+)\]|:(.+)", declarator))
        yield Declaration(name, base, declarator.partition(name or "\0")[0].count("*"), bounds)


class Types:
    def __init__(self, text: str):
        self.defined: dict[str, Declaration] = {}
        for statement in headers.statements(re.sub(NOISE, " ", text)):
            is_typedef, rest = statement.startswith("typedef"), statement.removeprefix("typedef")
            tag = re.match(r"\s*(struct|union|enum)\s+(\w+)\s*{", rest)
            for declaration in parse(rest) if is_typedef or tag else ():
                if is_typedef:
                    self.defined[declaration.name] = declaration
                if tag:
                    self.defined[f"{tag[1]} {tag[2]}"] = Declaration("", declaration.type)

    def resolve(self, declaration: Declaration) -> tuple[Declaration, list[str]]:
        """The same without typedefs, up to the first pointer, and the names that its type has on the way."""
        names = []
        while declaration.depth == 0 and isinstance(declaration.type, str) and declaration.type in self.defined:
            names.append(declaration.type)
            meant = self.defined[declaration.type]
            declaration = Declaration(declaration.name, meant.type, meant.depth, declaration.bounds + meant.bounds)
        return declaration, names
