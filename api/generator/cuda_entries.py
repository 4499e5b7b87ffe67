"""The exported entry point of each driver function."""

import re
from collections.abc import Iterator

from . import cuda_routes
from .cuda_client import THREAD
from .cuda_model import Api, Call
from .output import function

QUEUES_WORK = re.compile(r"cu(Launch(?!HostFunc)|GraphLaunch|Memcpy|Memset)")


def may_be_traced(call: Call) -> bool:
    """Queries that the client answers are left alone: they are many, and take no time."""
    return call.is_supported and not call.has("early") and call.annotation.kind not in ("local", "cached")


def tracer(call: Call, name: str) -> Iterator[str]:
    """Calls the entry point again, between the profiler's hooks. CUPTI passes the parameters as one struct."""
    names = ", ".join(call.prototype.names)
    members = "".join(f"{declaration}; " for declaration in call.prototype.declarations)
    facts = f'OB_OP_{call.name}, CUPTI_DRIVER_TRACE_CBID_{name}, "{name}", {"&parameters_" if names else "NULL"}'
    body = [
        *([f"struct {{ {members}}} parameters_ = {{{names}}};"] if names else []),
        f"ob_traced_call call_ = {{{facts}, .queues_work = {int(bool(QUEUES_WORK.match(name)))}}};",
        "ob_traced_call_begin(&call_);",
        f"return ob_traced_call_end(&call_, {name}({names}));",
    ]
    yield f"OB_EXPORT CUresult {name}({', '.join(call.prototype.declarations) or 'void'});"
    head = f"static __attribute__((cold, noinline)) CUresult traced_{name}"
    yield from function(head, call.prototype.declarations, body)


def entry_body(routes: cuda_routes.Routes, call: Call, per_thread: bool) -> Iterator[str]:
    if not call.is_supported:
        yield from (f"(void){name};" for name in call.prototype.names)
        yield f'return ob_unsupported("{call.name}");'
        return
    yield f"{THREAD} = ob_enter{'_early' if call.has('early') else ''}(OB_OP_{call.name});"
    refusal = "CUDA_ERROR_OUT_OF_MEMORY" if call.has("early") else "ob_entry_refusal()"
    yield f"if (ob_unlikely(thread == NULL)) return {refusal};"
    if routed := routes.routed_call(call, per_thread):
        yield f"if (ob_unlikely(ob_session_count > 1)) return ob_leave(thread, {routed});"
    yield "CUresult result_;"
    yield from cuda_routes.run(call, "true" if per_thread else "")
    yield "return ob_leave(thread, result_);"


def entries(api: Api, traceable: list[str]) -> Iterator[str]:
    routes = cuda_routes.Routes(api)
    yield "#include <cupti_driver_cbid.h>"
    for name in (
        "generated/client_calls",
        "generated/client_routes",
        "client/profile/traced_call",
        "client/session/entry",
    ):
        yield f'#include "{name}.h"'
    for call in api.calls.values():
        for name in filter(None, (call.name, call.per_thread_name) if call.is_public else ()):
            body = list(entry_body(routes, call, per_thread=name != call.name))
            if name in traceable and may_be_traced(call):
                yield from tracer(call, name)
                body.insert(0, f"if (ob_call_needs_tracing()) return traced_{name}({', '.join(call.prototype.names)});")
            yield from function(f"OB_EXPORT CUresult {name}", call.prototype.declarations, body)
