"""With several servers, `ob_routed_NAME` sends each call to one of them. api/routes/README.md has the rules."""

import re
from collections.abc import Iterator
from pathlib import Path

from . import annotations, cuda_ordinals
from .annotations import Annotation
from .cuda_client import THREAD
from .cuda_model import Api, Call
from .output import function

FOLDER = Path(__file__).resolve().parents[1] / "routes"
KINDS = {"derived", "anywhere", "by_hand", "refused"}
SETTINGS = {"async", "copy", "mixed"}
ROLES = r"id|address|addresses\[\w+\]|home|plain|\w+\.stream"
COPIED = {"CUfunction": "kernel", "CUkernel": "kernel", "CUlibrary": "library"}


def run(call: Call, per_thread: str) -> Iterator[str]:
    """Statements that make the call on the thread's session. `per_thread` is empty if it cannot be true."""
    before = [f"thread->per_thread_default = {per_thread};"] if per_thread else []
    after = ["thread->per_thread_default = false;"] if per_thread else []
    if not call.has("unlocked"):
        before, after = [*before, "ob_lock();"], ["ob_unlock();", *after]
    yield from (*before, f"result_ = ob_{call.name}({', '.join(['thread', *call.prototype.names])});", *after)


class Routes:
    def __init__(self, api: Api):
        self.api, self.lines = api, annotations.read(FOLDER.glob("*.api"))

    def check(self) -> None:
        for name, line in self.lines.items():
            if name not in self.api.calls or line.kind not in KINDS:
                raise line.error("unknown function or kind")
            for key, role in line.settings.items():
                if key not in SETTINGS and not (
                    key in self.api.calls[name].prototype.names and re.fullmatch(ROLES, role)
                ):
                    raise line.error(f"cannot read {key}={role}")

    def line(self, call: Call) -> Annotation | None:
        return self.lines.get(call.alias or call.name)

    def kind(self, call: Call) -> str:
        if not call.is_public or not call.is_supported or call.has("early"):
            return "anywhere"
        return line.kind if (line := self.line(call)) else "derived"

    def settings(self, call: Call) -> dict[str, str]:
        return line.settings if (line := self.line(call)) else {}

    def routed_call(self, call: Call, per_thread: bool) -> str:
        """Empty for a function that needs no session."""
        original = self.api.calls[call.alias or call.name]
        leading = ["thread", str(per_thread).lower()] if original.per_thread_name else ["thread"]
        arguments = ", ".join([*leading, *call.prototype.names])
        return "" if self.kind(call) == "anywhere" else f"ob_routed_{original.name}({arguments})"

    def narrowing(self, call: Call, stream: str) -> Iterator[str]:
        """Each parameter names a session, or leaves the choice open."""
        roles = self.settings(call)
        if stream:
            yield f"ob_route_to(&route_, ob_session_of_stream(thread, {stream}));"
        for each in call.prototype.parameters if "copy" not in roles else ():
            name, role = each.name, roles.get(each.name, "")
            if role == "plain" or each.type == "CUstream":
                continue
            if role.startswith("addresses"):
                yield f"ob_route_addresses(&route_, {name}, {role.removeprefix('addresses')[1:-1]});"
            elif role == "address" or each.type == "CUdeviceptr":
                yield f"ob_route_to(&route_, ob_window_holder((uintptr_t){name}));"
            elif each.type == "CUdevice":
                yield f"ob_route_device(&route_, {name});"
            elif each.type == cuda_ordinals.ALLOCATION:
                yield f"ob_route_allocation(&route_, {name});"
            elif each.type in self.api.handle_types and (each.type not in COPIED or role == "home"):
                yield f"ob_route_to(&route_, ob_session_of({name}));"
        for sent in (argument for argument in call.arguments if argument.sends_bytes):
            for where in cuda_ordinals.locations(self.api, sent, sent.size):
                yield f"ob_route_locations(&route_, {sent.name}, {where});"
        yield from (
            f"ob_route_function(&route_, {p.name});" for p in call.prototype.parameters if p.type == "CUfunction"
        )

    def stream(self, call: Call) -> str:
        """An expression for the stream that the call's work goes to, if it has any."""
        for each in call.prototype.parameters:
            if (role := self.settings(call).get(each.name, "")).endswith(".stream"):
                return f"{each.name} != NULL ? {each.name}->{role.removesuffix('.stream')} : NULL"
            if each.type == "CUstream":
                return each.name
        in_current_context = call.per_thread_name or ((line := self.line(call)) and "current" in line.flags)
        return "NULL" if in_current_context else ""

    def crossing(self, call: Call, stream: str) -> Iterator[str]:
        """For work on one server's memory in another's stream."""
        settings, names = self.settings(call), ", ".join(call.prototype.names)
        meant = stream if stream != "NULL" else "per_thread_ ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY"
        addresses = [each.name for each in call.prototype.parameters if each.type == "CUdeviceptr"]
        if "copy" in settings:
            yield f"ob_box box_ = {settings['copy']};"
            yield f"if (ob_copy_crosses(thread, &box_, {stream}))"
            yield f"    return ob_copy_across(&box_, {meant}, {str(stream == 'NULL').lower()});"
        elif len(addresses) == 1 and (stream in call.prototype.names or "async" in settings):
            holder = f"ob_window_holder({addresses[0]})"
            yield f"if (ob_sessions_are_apart({holder}, ob_session_of_stream(thread, {stream}))) {{"
            if "async" in settings:
                yield f"    return {settings['async']}({names}, {meant});"
            else:
                yield "    ob_detour detour_;"
                yield f"    CUresult begun_ = ob_detour_begin(&detour_, {stream}, {addresses[0]});"
                yield f"    {stream} = detour_.side.stream;"
                yield f"    return begun_ == CUDA_SUCCESS ? ob_detour_end(&detour_, {call.name}({names})) : begun_;"
            yield "}"

    def body(self, call: Call) -> Iterator[str]:
        settings, stream = self.settings(call), self.stream(call)
        if self.kind(call) == "refused":
            yield from (f"(void){name};" for name in re.findall(r"(\w+)(?:,|$)", ",".join(parameters(call))))
            yield f'return ob_unsupported("{call.name} with several servers");'
            return
        cuda_ordinals.check(self.api, call)
        if call.per_thread_name and stream in call.prototype.names:
            yield f"if (per_thread_ && {stream} == NULL) {stream} = CU_STREAM_PER_THREAD;"
        yield from self.crossing(call, stream)
        yield "ob_route route_ = {.thread = thread};"
        yield from self.narrowing(call, stream)
        if "mixed" in settings:
            yield f"if (route_.is_mixed) return {settings['mixed']};"
        yield f'CUresult result_ = ob_route_open(&route_, "{call.name}");'
        for each in call.prototype.parameters:
            if each.type in COPIED and settings.get(each.name) != "home":
                kind = COPIED[each.type]
                yield f"if (result_ == CUDA_SUCCESS) result_ = ob_route_{kind}_copy(thread, (CU{kind} *)&{each.name});"
        yield "if (result_ == CUDA_SUCCESS) {"
        yield from (f"    {line}" for line in run(call, "per_thread_" if call.per_thread_name else ""))
        yield "}"
        for name in (name for name, role in settings.items() if role == "id"):
            yield f"if (result_ == CUDA_SUCCESS) *{name} = ob_id_from_wire(route_.session, *{name});"
        yield "return ob_visit_end(thread, route_.before, result_);"

    def routed(self) -> list[Call]:
        return [call for call in self.api.calls.values() if self.kind(call) != "anywhere" and not call.alias]


def parameters(call: Call) -> list[str]:
    return [THREAD, *(["bool per_thread_"] if call.per_thread_name else []), *call.prototype.declarations]


def header(api: Api) -> Iterator[str]:
    yield from ("#pragma once", '#include "client/session/thread.h"')
    yield from (f"CUresult ob_routed_{call.name}({', '.join(parameters(call))});" for call in Routes(api).routed())


def source(api: Api) -> Iterator[str]:
    routes = Routes(api)
    routes.check()
    for name in ("client/session/entry", "client/several/copy", "client/several/order", "generated/client_calls"):
        yield f'#include "{name}.h"'
    for call in routes.routed():
        if routes.kind(call) != "by_hand":
            yield from function(f"CUresult ob_routed_{call.name}", parameters(call), routes.body(call))
