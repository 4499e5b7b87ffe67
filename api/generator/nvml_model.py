"""Lays each NVML function out as the slots and fields of src/protocol/nvml.h. api/nvml/README.md has the syntax."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from . import annotations, headers
from .annotations import Annotation
from .headers import Parameter, Prototype

KINDS = ("query", "refused", "custom", "local")
HANDLE_ROLES = {"in": "HANDLE_IN", "freed": "HANDLE_FREED", "out": "HANDLE_OUT"}
# For an array whose room the caller does not state. The longest, a GPU's MIG or vGPU placements, is a few dozen.
UNSTATED_ROOM = "1024"

Initializer = dict[str, str]  # of a C struct: each member's expression


@dataclass
class Function:
    prototype: Prototype
    kind: str
    is_unchanging: bool = False
    slots: list[Initializer] = field(default_factory=list)
    fields: list[Initializer] = field(default_factory=list)


@dataclass(frozen=True)
class Types:
    handles: list[str]
    structs: dict[str, list[Parameter]]

    def addresses(self, struct: str) -> Iterator[Parameter]:
        """The members, at any depth, that are pointers or handles."""
        for member in self.structs.get(struct, []):
            if member.depth or member.base in self.handles:
                yield member
            else:
                yield from (Parameter(f"{member.name}.{each.name}", each.type) for each in self.addresses(member.base))

    def versions(self, struct: str) -> list[str]:
        """The types that a pointer to a versioned struct may really point to; none if it is not versioned."""
        if [member.name for member in self.structs.get(struct, [])[:1]] != ["version"]:
            return []
        stem = re.sub(r"(_v\d+|V)?_t$", "", struct)
        return sorted({struct, *(name for name in self.structs if re.fullmatch(rf"{stem}_v\d+_t", name))})


@dataclass(frozen=True)
class Api:
    functions: list[Function]  # sorted by name
    errors: list[str]


def place(slot: int, offset: str = "0") -> str:
    return f"{{true, {slot}, {offset}}}"


class Layout:
    """Fills in one function, and accounts for every setting and every address on the way."""

    def __init__(self, function: Function, annotation: Annotation, types: Types) -> None:
        self.function, self.annotation, self.types = function, annotation, types
        self.settings = dict(annotation.settings)
        self.parameters = function.prototype.parameters

    def fill(self) -> None:
        self.function.slots = [self.parameter_slot(index) for index in range(len(self.parameters))]
        for index, parameter in enumerate(self.parameters):
            self.add_members(index, parameter)
        for word in (*self.settings, *(self.annotation.flags - {"bytes", "unchanging"})):
            raise self.annotation.error(f"{word} matches nothing")
        self.function.is_unchanging = "unchanging" in self.annotation.flags
        if self.function.is_unchanging and not self.is_plain():
            raise self.annotation.error("the client cannot keep an answer with an array, a label or a lowered number")

    def is_plain(self) -> bool:
        roles = ("OB_NVML_HANDLE_IN", "OB_NVML_HANDLE_OUT")
        return all(slot["shape"] != "OB_NVML_ARRAY" for slot in self.function.slots) and all(
            each["role"] in roles and each["stride"] == "0" for each in self.function.fields
        )

    def take(self, name: str) -> tuple[str, list[str]]:
        """Splits the setting `name=WORD[ARGUMENT,...]`; the word is empty if there is none."""
        word, _, arguments = self.settings.pop(name, "").removesuffix("]").partition("[")
        return word, arguments.split(",")

    def add_field(self, role: str, where: str, detail: str = "0", stride: str = "0") -> None:
        self.function.fields.append({"role": f"OB_NVML_{role}", "place": where, "stride": stride, "detail": detail})

    def add_handle(self, role: str, handle_type: str, where: str, stride: str = "0") -> None:
        words = re.findall("[A-Z][a-z]*", handle_type)
        self.add_field(HANDLE_ROLES[role], where, f"OB_NVML_{'_'.join(words).upper()}", stride)

    def array_slot(self, word: str, element: str, count: Initializer) -> Initializer:
        shapes = {"text": "STRING", "out": "ARRAY", "all": "ARRAY", "inout": "RECORDS"}
        if word not in shapes:
            raise self.annotation.error(f"a pointer to {element} needs one of {', '.join(shapes)}")
        if any(self.types.addresses(element)):
            raise self.annotation.error(f"an array of {element} holds addresses")
        size = "1" if "bytes" in self.annotation.flags else f"sizeof({element})"
        return {"shape": f"OB_NVML_{shapes[word]}", "size": size, **count} | (
            {"limit": UNSTATED_ROOM} if word == "all" else {}
        )

    def parameter_slot(self, index: int) -> Initializer:
        parameter = self.parameters[index]
        word, arguments = self.take(parameter.name)
        size = f"sizeof({parameter.base})"
        is_handle = parameter.base in self.types.handles
        if parameter.depth > 1:
            raise self.annotation.error(f"{parameter.name} points to a pointer")
        if parameter.depth == 0:
            if is_handle and word in ("", "freed"):
                self.add_handle(word or "in", parameter.base, place(index))
            elif word == "max":
                self.add_field("AT_MOST", place(index), arguments[0])
            elif word:
                raise self.annotation.error(f"{word} does not apply to {parameter.name}")
            return {"shape": "OB_NVML_VALUE", "input_only": "true", "size": size}
        if is_handle:
            self.add_handle("out", parameter.base, place(index), size if word else "0")
        if parameter.type == "const char *" and not word:
            return {"shape": "OB_NVML_TEXT", "input_only": "true"}
        if word or parameter.base == "char":
            names = self.function.prototype.names
            count = {"count": place(names.index(arguments[0]))} if arguments[0] in names else {"limit": arguments[0]}
            return self.array_slot(word, parameter.base, count)
        slot = {"shape": "OB_NVML_FIXED", "input_only": str(parameter.is_const).lower(), "size": size}
        if versions := self.types.versions(parameter.base):
            union = " ".join(f"{name} v{number};" for number, name in enumerate(versions))
            slot |= {"shape": "OB_NVML_VERSIONED", "limit": f"sizeof(union {{ {union} }})"}
        return slot

    def add_members(self, index: int, parameter: Parameter) -> None:
        def offset(member: str) -> str:
            return f"offsetof({parameter.base}, {member})"

        tail, stride = None, "0"
        addresses = list(self.types.addresses(parameter.base))
        for member in self.types.structs.get(parameter.base, []):
            if member in addresses:
                continue
            word, arguments = self.take(f"{parameter.name}.{member.name}")
            if word == "max":
                self.add_field("AT_MOST", place(index, offset(member.name)), arguments[0])
            elif word == "tail":
                tail, stride = member.name, f"sizeof({member.base})"
                self.function.slots[index] = {
                    "shape": "OB_NVML_RECORDS",
                    "head": offset(tail),
                    "size": stride,
                    "count": place(index, offset(arguments[0])),
                    "limit": [*arguments, "0"][1],
                }
            elif word:
                raise self.annotation.error(f"{word} does not apply to {member.name}")
        for member in addresses:
            word, arguments = self.take(f"{parameter.name}.{member.name}")
            in_tail = member.name.startswith(f"{tail}.")
            where = place(index, offset(member.name.replace(".", "[0].", 1) if in_tail else member.name))
            if not member.depth and word in HANDLE_ROLES:
                self.add_handle(word, member.base, where, stride if in_tail else "0")
            elif member.type == "char *" and word == "label":
                self.add_field("LABEL", where, stride=stride if in_tail else "0")
            elif member.depth == 1 and word and not in_tail and member.base not in self.types.handles:
                links = {"count": place(index, offset(arguments[0])), "pointer": where}
                self.function.slots.append(self.array_slot(word, member.base, links))
            else:
                raise self.annotation.error(f"say what {parameter.name}.{member.name} ({member.type}) holds")


def load(compiler: str, folder: Path, include: str) -> Api:
    # The macro makes nvml.h declare every version of each function under its own name.
    text = headers.preprocess(compiler, ["nvml.h"], [f"-I{include}", "-DNVML_NO_UNVERSIONED_FUNC_DEFS"])
    prototypes = headers.prototypes(text, r"(?:nvmlReturn_t|char\s*\*)")
    types = Types(headers.handle_types(text), headers.struct_members(text))
    annotated = annotations.read(folder.glob("*.api"))
    annotations.check_coverage(annotated, prototypes)
    functions = []
    for name, annotation in sorted(annotated.items()):
        if annotation.kind not in KINDS:
            raise annotation.error(f"the kind is not one of {', '.join(KINDS)}")
        functions.append(Function(prototypes[name], annotation.kind))
        if annotation.kind in ("query", "custom"):
            Layout(functions[-1], annotation, types).fill()
    return Api(functions, headers.enum_values(text, "nvmlReturn_t"))
