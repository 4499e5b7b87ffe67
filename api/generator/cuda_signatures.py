"""A signature for each operation: a hash of what its bytes mean, and of nothing that is only a name in our code.

Each is a C constant expression, so that the compiler supplies the sizes, offsets and values of constants.
"""

import hashlib
import re

from .c_types import Declaration, Enum, Record
from .cuda_model import Api, Argument, Call
from .cuda_structs import Site

SIZES = {"_Bool": 1, "char": 1, "short": 2, "long": 8, "double": 8}


def scalar(written: str) -> str:
    """The same for every spelling of a type."""
    words = set(written.split())
    if words in ({"void"}, {"char"}):
        return "byte"
    kind = "f" if words & {"float", "double"} else "u" if "unsigned" in words else "i"
    return f"{kind}{next((size for word, size in SIZES.items() if word in words), 4)}"


class Signature:
    def __init__(self, api: Api, call: Call):
        self.api, self.call = api, call
        self.constants: list[str] = []
        self.types: set[str] = set()  # the names of all that it covers
        settings = call.annotation.settings
        self.text = repr(
            [
                call.name,
                settings.get("revision", "0"),
                call.has("always"),
                [self.argument(each) for each in call.arguments],
                [self.carried(name) for name in re.findall(r"\w+", settings.get("carries", ""))],
            ]
        )

    def expression(self) -> str:
        mixed = f"UINT64_C(0x{hashlib.sha256(self.text.encode()).hexdigest()[:16]})"
        for constant in self.constants:
            mixed = f"OB_MIX({mixed}, {constant})"
        return mixed

    def constant(self, expression: str) -> str:
        self.constants.append(expression)
        return "#"

    def carried(self, name: str) -> object:
        return self.constant(name) if name.isupper() else self.layout(Declaration("", name))

    def layout(self, declaration: Declaration) -> object:
        meant, names = self.api.types.resolve(declaration)
        self.types.update(names)
        bounds = [self.constant(bound) for bound in meant.bounds]
        is_nvidias = any(name.startswith("CU") for name in names)
        if meant.depth > 0:
            return next((name for name in names if name in self.api.handle_types), "pointer"), bounds
        if isinstance(meant.type, Enum):
            return "enum", [] if is_nvidias else [self.constant(name) for name in meant.type.names], bounds
        if isinstance(meant.type, Record):
            size = self.constant(f"sizeof({names[0]})") if names else ""
            if is_nvidias:  # a later CUDA may give a meaning to reserved bytes, but never moves a member
                return names[0], size, bounds
            return meant.type.is_union, [self.layout(member) for member in meant.type.members], size, bounds
        if not re.fullmatch(r"(\s*(void|_Bool|char|short|int|long|float|double|signed|unsigned))+", meant.type):
            raise self.call.annotation.error(f"no header defines {meant.type}")
        return scalar(meant.type), bounds

    def formula(self, written: str, element: str = "") -> list[str]:
        """A count or a condition, with positions in place of the names of parameters and members."""
        parameters = {each.name: (f"@{index}", each.base) for index, each in enumerate(self.call.prototype.parameters)}
        parameters["$"] = ("$", element)
        words = []
        for token in re.findall(r"sizeof\([^()]*\)|[\w$]+(?:(?:->|\.)\w+)*\(?|\S", written):
            head, *members = re.split(r"->|\.", token)
            if head in parameters:
                position, base = parameters[head]
                words += [position, self.constant(f"offsetof({base}, {'.'.join(members)})") if members else ""]
            elif token.endswith("("):
                words.append("function(")
            else:
                words.append(self.constant(token) if re.match(r"\w", token) else token)
        return words

    def sites(self, sites: tuple[Site, ...], element: str) -> list[object]:
        found: list[object] = []
        for site in sites:
            if site.role in ("handle", "weak", "in"):  # the other roles are one end's own business
                found += [self.formula(each, element) for each in (site.path, *site.conditions)]
            if site.role in ("handle", "weak"):
                found.append(site.detail)
            if site.role == "in":
                inner = f"__typeof__(*{site.path.replace('$', f'(*({element} *)0)')})"
                found += [self.formula(site.detail, element), self.constant(f"sizeof({inner})")]
                found.append(self.sites(site.inner, inner))
        return found

    def argument(self, argument: Argument) -> object:
        parameter = argument.parameter
        stars = parameter.depth - (argument.sends_bytes or argument.returns_bytes)
        return [
            argument.mode,
            self.layout(Declaration("", parameter.base, stars)),
            self.formula(argument.count),
            self.formula(argument.used),
            self.sites(argument.sites, parameter.base),
        ]
