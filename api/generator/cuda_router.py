"""The router's entry points, which send each call to one server's copy of the shim. api/router/README.md has the rules.

python -m generator.cuda_router COMPILER CUDA_INCLUDE OUTPUT_FOLDER
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from . import annotations, cuda_model, headers, output
from .annotations import Annotation, AnnotationError
from .cuda_model import Api, Call
from .headers import Parameter

KINDS = {"derived", "by_hand", "refused"}
ROLES = r"id|address|home|plain|location(\.\w+)?|\w+\.stream"
ALLOCATION = "CUmemGenericAllocationHandle"
CODE = {"CUfunction": "kernel", "CUkernel": "kernel", "CUlibrary": "library"}
LEGACY, PER_THREAD = "CU_STREAM_LEGACY", "CU_STREAM_PER_THREAD"


def types_to_translate(text: str) -> set[str]:
    """Types that hold something whose value differs between servers, and which a shim could not tell from its own."""
    found = {"CUdevice", "CUmemLocation", "CUkernel", "CUfunction", ALLOCATION}
    for statement in headers.statements(text):
        is_type = re.match(r"typedef\b|(struct|union)\s+\w+\s*{", statement) and "(" not in statement.split("{")[0]
        if is_type and found.intersection(re.findall(r"\w+", statement)):
            for pattern in (r"(\w+)\s*$", r"^(?:typedef\s+)?\w+\s+(\w+)\s*{"):
                found.update(re.findall(pattern, statement))
    return found


class Router:
    def __init__(self, api: Api, routes: dict[str, Annotation]):
        self.api, self.routes = api, routes
        self.calls = [call for call in api.calls.values() if call.is_public]
        self.to_translate = types_to_translate(api.text)
        for name, route in routes.items():
            if name not in api.calls or route.kind not in KINDS:
                raise route.error("unknown function or kind")
            for key, role in route.settings.items():
                if key != "async" and (key not in api.calls[name].prototype.names or not re.fullmatch(ROLES, role)):
                    raise route.error(f"cannot read {key}={role}")

    def original(self, call: Call) -> Call:
        return self.api.calls[call.alias] if call.alias else call

    def settings(self, call: Call) -> dict[str, str]:
        return self.routes[call.name].settings if call.name in self.routes else {}

    def kind(self, call: Call) -> str:
        if call.name in self.routes:
            return self.routes[call.name].kind
        return "derived" if not call.is_supported or all(map(self.knows, call.prototype.parameters)) else "refused"

    def knows(self, parameter: Parameter) -> bool:
        if parameter.base in ("CUdevice", ALLOCATION, *CODE):
            return parameter.depth == 0 or (parameter.depth == 1 and not parameter.is_const)
        return parameter.base not in self.to_translate

    def needs(self, call: Call) -> Iterator[str]:
        """Statements that narrow `route_` down to one server, and turn the arguments into that server's."""
        parameters, roles = call.prototype.parameters, self.settings(call)
        if call.per_thread_name and not any(
            each.type == "CUstream" or "stream" in roles.get(each.name, "") for each in parameters
        ):
            yield "ob_route_stream(&route_, NULL);"
        for each in parameters:
            name, role = each.name, roles.get(each.name, "")
            if role.endswith(".stream"):
                yield f"if ({name} != NULL) ob_route_stream(&route_, {name}->{role.removesuffix('.stream')});"
            elif role.startswith("location") and each.depth == 0:
                yield f"ob_route_location(&route_, &{name});"
            elif role.startswith("location"):
                yield f"{each.base} {name}_;"
                yield f"if ({name} != NULL) {name}_ = *{name}, {name} = &{name}_;"
                yield f"if ({name} != NULL) ob_route_location(&route_, &{name}_{role.removeprefix('location')});"
            elif role == "address" or (each.type == "CUdeviceptr" and role != "plain"):
                yield f"ob_route_address(&route_, (uintptr_t){name});"
            elif each.type == "CUstream":
                yield f"ob_route_stream(&route_, {name});"
            elif each.type == "CUdevice":
                yield f"ob_route_device(&route_, &{name});"
            elif each.type == ALLOCATION:
                yield f"ob_route_allocation(&route_, &{name});"
            elif each.type in self.api.handle_types and (each.type not in CODE or role == "home"):
                yield f"ob_route_handle(&route_, {name});"
        for each in parameters:
            if each.type in CODE and roles.get(each.name) != "home":
                yield f"{each.name} = ob_route_{CODE[each.type]}(&route_, {each.name});"

    def results(self, call: Call) -> Iterator[str]:
        for each in call.prototype.parameters:
            name, role = each.name, self.settings(call).get(each.name, "")
            action = {
                "CUdevice *": f"*{name} = ob_device_joined(route_.server, *{name});",
                f"{ALLOCATION} *": f"*{name} = ob_route_tag_allocation(&route_, *{name});",
            }.get(each.type)
            if role == "id":
                action = f"*{name} = ob_joined_id(route_.server, *{name});"
            if action and role != "plain":
                yield f"if (result_ == CUDA_SUCCESS && {name} != NULL) {action}"

    def detour(self, call: Call, per_thread: bool) -> Iterator[str]:
        """For work on one server's memory in another's stream."""
        parameters, names = call.prototype.parameters, call.prototype.names
        addresses = [each.name for each in parameters if each.type == "CUdeviceptr"]
        stream = next((each.name for each in parameters if each.type == "CUstream"), "")
        twin = self.settings(call).get("async")
        if len(addresses) != 1 or not (stream or twin):
            return
        yield f"if (ob_unlikely(ob_is_elsewhere({addresses[0]}, {stream or 'NULL'}))) {{"
        if twin:
            yield f"    return {twin}({', '.join(names)}, {PER_THREAD if per_thread else LEGACY});"
        else:
            meant = f"ob_stream_meant({stream}, {str(per_thread).lower()})"
            yield "    ob_detour detour_;"
            yield f"    CUresult begun_ = ob_detour_begin(&detour_, {meant}, {addresses[0]});"
            yield "    if (begun_ != CUDA_SUCCESS) return begun_;"
            yield f"    {stream} = detour_.side.stream;"
            yield f"    return ob_detour_end(&detour_, {call.name}({', '.join(names)}));"
        yield "}"

    def body(self, exported: Call, symbol: str) -> Iterator[str]:
        call, per_thread = self.original(exported), symbol != exported.name
        names, kind = exported.prototype.names, self.kind(call)
        if call.has("early") or not call.is_supported:
            yield "if (ob_unlikely(!ob_router_load())) return CUDA_ERROR_DEVICE_UNAVAILABLE;"
        else:
            yield "if (ob_unlikely(!ob_router_is_ready())) return ob_router_refusal();"
        if kind == "refused":
            yield from (f"(void){name};" for name in names)
            yield f'return ob_router_refuse("{call.name}");'
        elif kind == "by_hand":
            leading = [str(per_thread).lower()] if call.per_thread_name else []
            yield f"return ob_router_{call.name}({', '.join([*leading, *names])});"
        elif not call.is_supported:
            yield f"return ob_shims[0].{symbol}({', '.join(names)});"
        elif call is not exported:
            yield f"return {call.per_thread_name if per_thread else call.name}({', '.join(names)});"
        else:
            yield from self.detour(call, per_thread)
            yield "ob_route route_ = OB_ROUTE_ANYWHERE;"
            yield from self.needs(call)
            yield f'CUresult result_ = ob_route_open(&route_, "{call.name}");'
            yield f"if (result_ == CUDA_SUCCESS) result_ = ob_shims[route_.server].{symbol}({', '.join(names)});"
            yield from self.results(call)
            yield "return ob_route_close(&route_, result_);"

    def symbols(self) -> list[tuple[Call, str]]:
        return [(call, name) for call in self.calls for name in (call.name, call.per_thread_name) if name]

    def header(self) -> Iterator[str]:
        yield from ("#pragma once", '#include "generated/calls.h"', "typedef struct ob_shim {")
        yield from (f"    __typeof__({name}) *{name};" for _, name in self.symbols())
        yield "} ob_shim;"
        yield "enum { OB_SHIM_SYMBOLS = sizeof(ob_shim) / sizeof(void *) };"
        yield "typedef struct ob_symbol { const char *name; void *routed; } ob_symbol;"
        yield "extern const ob_symbol ob_symbols[OB_SHIM_SYMBOLS]; /* in the order of ob_shim */"
        for call in self.calls:
            if self.kind(call) == "by_hand":
                leading = ["bool per_thread"] if call.per_thread_name else []
                yield f"CUresult ob_router_{call.name}({', '.join([*leading, *call.prototype.declarations])});"

    def entries(self) -> Iterator[str]:
        yield from (f'#include "router/{name}.h"' for name in ("lane", "library", "route"))
        for call, name in self.symbols():
            yield from output.function(f"OB_EXPORT CUresult {name}", call.prototype.declarations, self.body(call, name))
        yield "const ob_symbol ob_symbols[] = {"
        yield from (f'    {{"{name}", (void *){name}}},' for _, name in self.symbols())
        yield "};"


def load(compiler: str, root: Path, cuda_include: str) -> Router:
    return Router(cuda_model.load(compiler, root, cuda_include), annotations.read((root / "api/router").glob("*.api")))


def main() -> None:
    compiler, cuda_include, folder = sys.argv[1:]
    try:
        router = load(compiler, Path(__file__).resolve().parents[2], cuda_include)
    except AnnotationError as error:
        sys.exit(str(error))
    output.write(Path(folder) / "router_calls.h", router.header())
    output.write(Path(folder) / "router_entries.c", router.entries())


if __name__ == "__main__":
    main()
