"""Joins the driver's prototypes with their annotations. api/README.md explains the annotations."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import annotations, cuda_annotations, cuda_structs, headers
from .annotations import Annotation
from .c_types import Declaration, Types
from .cuda_structs import Finder, Site, Statement
from .headers import Parameter, Prototype

PER_THREAD_SUFFIXES = ("_ptsz", "_ptds")

# Exported by the driver, but declared in a header that the runtime's package does not carry.
PROFILER_PROTOTYPES = """
CUresult cuProfilerInitialize(const char *configFile, const char *outputFile, int outputMode);
CUresult cuProfilerStart(void);
CUresult cuProfilerStop(void);
"""

# The headers that declare graphics interop need those of OpenGL, EGL and VDPAU. None of it is supported, so only the
# names and versions matter, and these list them.
GRAPHICS_TYPEDEFS = ("cudaGLTypedefs.h", "cudaEGLTypedefs.h", "cudaVDPAUTypedefs.h")


def graphics_declarations(cuda_include: str) -> str:
    """A version's typedef and a prototype for each symbol, both without parameters."""
    text = "".join((Path(cuda_include) / name).read_text() for name in GRAPHICS_TYPEDEFS)
    found = sorted(set(re.findall(r"\*PFN_(cu(?!WGL)\w+?)_v(\d+)(_pt[sd][sz])?\)", text)))
    lines = []
    for name, version, suffix in found:
        rank = sum(other == name and not twin and int(since) <= int(version) for other, since, twin in found)
        lines.append(f"typedef CUresult (*PFN_{name}_v{version}{suffix})(void);")
        lines.append(f"CUresult {name}{f'_v{rank}' if rank > 1 else ''}{suffix}(void);")
    return "\n".join(lines) + "\n"


@dataclass(frozen=True)
class Argument:
    parameter: Parameter
    mode: str  # value, handle, string, in, out, inout, new, text
    count: str = "1"
    used: str = ""  # how many of an output's elements come back, if not all
    handle_type: str = ""
    sites: tuple[Site, ...] = ()  # what else in it, or in each of its elements, needs work

    @property
    def name(self) -> str:
        return self.parameter.name

    @property
    def sends_bytes(self) -> bool:
        return self.mode in ("in", "inout", "string")

    @property
    def returns_bytes(self) -> bool:
        return self.mode in ("out", "inout", "new", "text")

    def size_of(self, count: str) -> str:
        """A C expression for the bytes in `count` elements; `*pointer` counts as zero when the pointer is null."""
        if self.mode == "string":
            return f"ob_string_size({self.name})"
        count = re.sub(r"(?<![\w)])\*(\w+)", r"(\1 ? *\1 : 0)", count)
        element = "1" if self.parameter.base == "void" and self.parameter.depth == 1 else f"sizeof *{self.name}"
        return f"ob_array_size((uint64_t)({count}), {element})"

    @property
    def size(self) -> str:
        return self.size_of(self.count)

    def visit(self, statement: Statement, size: str = "", follows: bool = True) -> Iterator[str]:
        """C that runs `statement` at each of its sites, within the first `size` bytes if it is a pointer."""
        if self.mode == "value":
            return cuda_structs.visit(self.name, self.sites, statement, follows)
        count = f"{size or f'{self.name}_size_'} / sizeof *{self.name}"
        return cuda_structs.visit_all(self.name, count, self.sites, statement, follows)


@dataclass(frozen=True)
class Call:
    prototype: Prototype
    annotation: Annotation
    arguments: tuple[Argument, ...]  # empty unless it crosses the wire
    per_thread_name: str  # its twin for the per-thread default stream, if it has one

    @property
    def name(self) -> str:
        return self.prototype.name

    @property
    def is_supported(self) -> bool:
        return self.annotation.kind != "unsupported"

    @property
    def crosses_wire(self) -> bool:
        """Whether it has an operation of its own."""
        return "op" in self.annotation.settings

    @property
    def number(self) -> int:
        return int(self.annotation.settings["op"])

    @property
    def encoder(self) -> str:
        return cuda_annotations.encoder(self.annotation)

    @property
    def alias(self) -> str:
        """The function that this is only another name for, if there is one."""
        return "" if "(" in self.annotation.restatement else self.annotation.restatement

    @property
    def is_public(self) -> bool:
        return self.name.startswith("cu")

    @property
    def inputs(self) -> list[Argument]:
        return [argument for argument in self.arguments if argument.mode in ("value", "in", "inout")]

    @property
    def required(self) -> list[Argument]:
        """The pointers that the worker refuses to take null for."""
        names = re.findall(r"\w+", self.annotation.settings.get("required", ""))
        return [argument for argument in self.arguments if argument.name in names]

    def has(self, flag: str) -> bool:
        return flag in self.annotation.flags


@dataclass(frozen=True)
class Api:
    calls: dict[str, Call]
    handle_types: list[str]
    internal_headers: list[str]
    included_headers: list[str]  # by the annotations
    extra_declarations: str  # of what the driver exports and cuda.h lacks
    text: str  # all the headers, preprocessed
    types: Types

    def includes(self, folder: str) -> list[str]:
        return [f'#include "{name}"' for name in self.included_headers if name.startswith(f"{folder}/")]


def describe(parameter: Parameter, finder: Finder) -> Argument:
    annotation, name = finder.function, parameter.name
    written = annotation.settings.get(name, "")
    handle_type = parameter.base if parameter.base in finder.handles and parameter.depth <= 1 else ""
    element = Declaration(name, parameter.base, max(parameter.depth - 1, 0))
    if written == "value":
        return Argument(parameter, "value")
    if parameter.depth == 0 and handle_type:
        return Argument(parameter, "handle", handle_type=handle_type)
    if parameter.depth == 0 and written in ("", "null", "shared"):
        return Argument(parameter, "value", sites=finder.find(element, written))
    if parameter.depth == 1 and handle_type and written == "weak":
        return Argument(parameter, "out", sites=finder.find(element, written))
    if not written:
        if parameter.type == "const char *":
            return Argument(parameter, "string")
        if parameter.base in ("void", "char") and parameter.depth == 1:
            raise annotation.error(f"{name} needs a direction and a size")
        written = "in" if parameter.is_const else "out"
    match = re.fullmatch(r"(in|out|inout|new|text)(?:\[([^,]+)(?:,(.+))?\])?", written)
    if match is None or parameter.depth == 0:
        raise annotation.error(f"cannot read {name}={written}")
    sites = () if handle_type or "flat" in annotation.flags else finder.find(element)
    if match[1] == "inout" and any(site.role == "in" for site in sites):
        raise annotation.error(f"{name} has a member that is followed, and so cannot come back")
    is_generated = annotation.name.startswith("cu") and "client" not in annotation.flags
    if is_generated and match[1] != "out" and any(site.detail == "CUstream" for site in sites):
        raise annotation.error(f"{name} may hold a thread's default stream: resolve it in a `client` function")
    return Argument(parameter, match[1], match[2] or "1", match[3] or "", handle_type, sites)


def load(compiler: str, root: Path, cuda_include: str) -> Api:
    internal = sorted(f"protocol/cuda/{path.name}" for path in (root / "src/protocol/cuda").glob("*.h"))
    included = cuda_annotations.included_headers(root)
    internal += [name for name in included if not name.startswith(("client/", "server/"))]
    flags = ["-D__CUDA_API_VERSION_INTERNAL", f"-I{cuda_include}", f"-I{root / 'src'}"]
    extra = PROFILER_PROTOTYPES + graphics_declarations(cuda_include)
    text = headers.preprocess(compiler, ["cuda.h", "cudaTypedefs.h", *internal], flags) + extra
    declared = headers.prototypes(text, "CUresult")
    plain = {name: prototype for name, prototype in declared.items() if not name.endswith(PER_THREAD_SUFFIXES)}
    notes = cuda_annotations.read(root)
    annotations.check_coverage(notes, plain)

    handles = [name for name in headers.handle_types(text) if name.startswith("CU")]
    types, rules = Types(text), cuda_annotations.read_types(root)
    for name, rule in rules.items():
        if name not in types.defined:
            raise rule.error("no header defines it")
    calls = {}
    for name, prototype in sorted(plain.items()):
        annotation = notes[name]
        if unknown := set(annotation.settings) - {*cuda_annotations.SETTINGS, *prototype.names}:
            raise annotation.error(f"unknown word {min(unknown)}")
        sent = prototype.parameters if "op" in annotation.settings else ()
        arguments = tuple(describe(parameter, Finder(types, handles, rules, annotation)) for parameter in sent)
        pointers = {argument.name for argument in arguments if argument.sends_bytes or argument.returns_bytes}
        if unknown := set(re.findall(r"\w+", annotation.settings.get("required", ""))) - pointers:
            raise annotation.error(f"{min(unknown)} is required, but is no pointer")
        twin = next((name + suffix for suffix in PER_THREAD_SUFFIXES if name + suffix in declared), "")
        calls[name] = Call(prototype, annotation, arguments, twin)
    return Api(calls, handles, internal, included, extra, text, types)
