"""The exported entry point of each driver function."""

from collections.abc import Iterator

from .cuda_client import THREAD
from .cuda_model import Api, Call
from .output import function


def entry_body(call: Call, per_thread: bool) -> Iterator[str]:
    names = call.prototype.names
    if not call.is_supported:
        yield from (f"(void){name};" for name in names)
        yield f'return ob_unsupported("{call.name}");'
        return
    operation = f"OB_OP_{call.name}"
    yield f"{THREAD} = ob_enter{'_early' if call.has('early') else ''}({operation});"
    refusal = "CUDA_ERROR_OUT_OF_MEMORY" if call.has("early") else "ob_entry_refusal()"
    yield f"if (ob_unlikely(thread == NULL)) return {refusal};"
    if per_thread:
        yield "thread->per_thread_default = true;"
    if not call.has("unlocked"):
        yield "ob_lock();"
    yield f"CUresult result_ = ob_{call.name}({', '.join(['thread', *names])});"
    if not call.has("unlocked"):
        yield "ob_unlock();"
    if per_thread:
        yield "thread->per_thread_default = false;"
    yield "return ob_leave(thread, result_);"


def entries(api: Api) -> Iterator[str]:
    for name in ("generated/client_calls", "client/session/entry"):
        yield f'#include "{name}.h"'
    for call in api.calls.values():
        for name in filter(None, (call.name, call.per_thread_name) if call.is_public else ()):
            body = entry_body(call, per_thread=name != call.name)
            yield from function(f"OB_EXPORT CUresult {name}", call.prototype.declarations, body)
