"""The exported entry point of each driver function."""

from collections.abc import Iterator

from . import cuda_routes
from .cuda_client import THREAD
from .cuda_model import Api, Call
from .output import function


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


def entries(api: Api) -> Iterator[str]:
    routes = cuda_routes.Routes(api)
    for name in ("generated/client_calls", "generated/client_routes", "client/session/entry"):
        yield f'#include "{name}.h"'
    for call in api.calls.values():
        for name in filter(None, (call.name, call.per_thread_name) if call.is_public else ()):
            body = entry_body(routes, call, per_thread=name != call.name)
            yield from function(f"OB_EXPORT CUresult {name}", call.prototype.declarations, body)
