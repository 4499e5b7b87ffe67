"""Finds the places inside an argument that cannot cross the wire as they are, and writes the loops that visit them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from .annotations import Annotation
from .c_types import Declaration, Record, Types

ROLES = {"if", "weak", "null", "cleared", "value", "shared", "in", "server"}
HOOKS = ("valid", "accept", "issue")
Roles = dict[str, str]  # each with what its brackets hold


@dataclass(frozen=True)
class Site:
    """One such place. In its C expressions, `$` stands for the argument, or for each of its elements."""

    path: str
    role: str  # handle, or one of ROLES or HOOKS
    detail: str = ""  # a handle's type, a count of elements, a condition, or the function that a hook calls
    conditions: tuple[str, ...] = ()
    inner: tuple["Site", ...] = ()  # in the elements that an `in` pointer leads to


def member_names(record: Record) -> Iterator[str]:
    for member in record.members:
        yield from member_names(member.type) if not member.name and isinstance(member.type, Record) else [member.name]


class Finder:
    """Walks one argument's type, by the `type` lines of the annotations."""

    def __init__(self, types: Types, handles: list[str], rules: dict[str, Annotation], function: Annotation):
        self.types, self.handles, self.rules, self.function = types, handles, rules, function
        self.pending: dict[str, tuple[Roles, Annotation]] = {}

    def find(self, element: Declaration, role: str = "") -> tuple[Site, ...]:
        self.pending = {"$": ({role: ""}, self.function)} if role else {}
        sites = tuple(self.walk(element, "$", (), False))
        for path, (_, rule) in self.pending.items():
            raise rule.error(f"{path.removeprefix('$.')} names no member that is reached")
        return sites

    def take_rule(self, rule: Annotation, meant: Declaration, path: str, conditions: tuple[str, ...]) -> Iterator[Site]:
        names = "|".join(member_names(meant.type)) if isinstance(meant.type, Record) else "(?!)"

        def qualified(expression: str) -> str:
            return re.sub(rf"(?<![\w.])(?=(?:{names})\b)", f"{path}.", expression)

        for key, written in rule.settings.items():
            if key in HOOKS:
                yield Site(path, key, qualified(written.strip("[]")), conditions)
                continue
            roles = {role: qualified(detail) for role, detail in re.findall(r"(\w+)(?:\[([^\]]*)\])?", written)}
            if set(roles) - ROLES:
                raise rule.error(f"cannot read {key}={written}")
            self.pending.setdefault(f"{path}.{key}", (roles, rule))

    def walk(self, member: Declaration, path: str, conditions: tuple[str, ...], overlaps: bool) -> Iterator[Site]:
        """`overlaps` says that it is in a union, and that nothing has said yet when it is the member in use."""
        roles = dict(self.pending.pop(path)[0]) if path in self.pending and member.name else {}
        if "if" in roles:
            conditions, overlaps = (*conditions, roles.pop("if")), False
        meant, names = self.types.resolve(member)
        rules = [self.rules[name] for name in names if name in self.rules]
        if "server" in roles or any("server" in rule.flags for rule in rules):
            if "server" not in self.function.flags and self.function.name.startswith("cu"):
                raise self.function.error(f"needs a `server` function to check {self.describe(member, path)}")
            return
        sites = [site for rule in rules for site in self.take_rule(rule, meant, path, conditions)]
        if isinstance(meant.type, Record) and meant.depth == 0:
            for inner in meant.type.members:
                inner_path = f"{path}.{inner.name}" if inner.name else path
                sites += self.walk(inner, inner_path, conditions, overlaps or meant.type.is_union)
        elif "value" not in roles:
            sites += [replace(site, conditions=conditions) for site in self.leaf(meant, names, path, roles)]
            if sites and overlaps:
                raise self.function.error(f"{self.describe(member, path)} is in a union: say `if` it is in use")
        if sites and meant.bounds:
            raise self.function.error(f"{self.describe(member, path)} is an array: check it in a `server` function")
        yield from sites

    def leaf(self, meant: Declaration, names: list[str], path: str, roles: Roles) -> Iterator[Site]:
        handle = next((name for name in names if name in self.handles), "")
        if "in" in roles:
            finder = Finder(self.types, self.handles, self.rules, self.function)
            yield Site(path, "in", roles["in"] or "1", inner=finder.find(replace(meant, depth=meant.depth - 1)))
        elif roles:
            yield from (Site(path, role, handle) for role in roles)
        elif handle:
            yield Site(path, "handle", handle)
        elif meant.depth > 0:
            raise self.function.error(f"{self.describe(meant, path)} is a pointer: say what it is in a `type` line")

    @staticmethod
    def describe(member: Declaration, path: str) -> str:
        return member.name if path == "$" else f"the member {path.removeprefix('$.')}"


Statement = Callable[[Site], str]  # a line of C, or nothing


def visit(element: str, sites: tuple[Site, ...], statement: Statement, follows: bool = True) -> Iterator[str]:
    """Runs `statement` at each site of one element. If it `follows`, also where `in` pointers lead."""
    for site in sites:
        lines = list(filter(None, [statement(site).replace("$", element)]))
        if follows and site.inner:
            pointer, count = (each.replace("$", element) for each in (site.path, site.detail))
            lines += visit_all(pointer, f"(size_t)({count})", site.inner, statement)
        if lines and site.conditions:
            condition = " && ".join(f"({each})" if site.conditions[1:] else each for each in site.conditions)
            lines = [f"if ({condition.replace('$', element)}) {{", *(f"    {line}" for line in lines), "}"]
        yield from lines


def visit_all(
    pointer: str, count: str, sites: tuple[Site, ...], statement: Statement, follows: bool = True
) -> Iterator[str]:
    index = f"i{pointer.count('[')}_"
    if lines := list(visit(f"{pointer}[{index}]", sites, statement, follows)):
        yield f"for (size_t {index} = 0; {pointer} != NULL && {index} < {count}; {index}++) {{"
        yield from (f"    {line}" for line in lines)
        yield "}"


def block_size(site: Site) -> str:
    """The bytes that an `in` pointer leads to."""
    return f"ob_array_size((uint64_t)({site.detail}), sizeof *{site.path})"
