"""The client's side of each driver function: its encoder."""

from collections.abc import Iterator

from .cuda_model import Api, Call
from .output import function

THREAD = "ob_thread *thread"


def encoder_head(call: Call) -> tuple[str, list[str]]:
    verb, extra = {
        "waited": ("call", []),
        "posted": ("submit", ["ob_how how_"]),
        "cached": ("recall", ["uint64_t salt_"]),
    }[call.kind]
    return f"CUresult ob_{verb}_{call.name}", [THREAD, *extra, *call.prototype.declarations]


def encoder_body(call: Call) -> Iterator[str]:
    sizes, puts = ["0"], []
    for argument in call.arguments:
        name = argument.name
        if argument.mode == "handle" and argument.handle_type == "CUstream":
            yield f"{name} = ob_stream_on_wire(thread, {name});"
        if argument.sends_bytes or argument.returns_bytes:
            yield f"const size_t {name}_size_ = {argument.size};"
        if argument.sends_bytes:
            sizes.append(f"ob_block_wire_size({name}, {name}_size_)")
            puts.append(f"ob_put_block(&at_, {name}, {name}_size_);")
        elif argument.returns_bytes:
            sizes.append("OB_WORD")
            puts.append(f"ob_put_word(&at_, {name} != NULL);")
        else:
            sizes.append(f"ob_value_wire_size(sizeof {name})")
            puts.append(f"ob_put_value(&at_, &{name}, sizeof {name});")

    how = "how_" if call.kind == "posted" else "OB_WAIT"
    yield "uint8_t *at_;"
    yield f"CUresult result_ = ob_command_begin(thread, {how}, OB_OP_{call.name}, {' + '.join(sizes)}, &at_);"
    yield "if (ob_unlikely(result_ != CUDA_SUCCESS)) return result_;"
    yield from puts
    if call.kind == "posted":
        yield "if (ob_likely(how_ == OB_POST)) return ob_command_post(at_);"
    yield "ob_reader reply_;"
    if call.kind == "cached":
        yield "result_ = ob_memo_wait(thread, salt_, &reply_);"
    else:
        yield "result_ = ob_command_wait(thread, &reply_);"
    yield "if (result_ != CUDA_SUCCESS && reply_.at == reply_.end) return result_;"
    for argument in call.arguments:
        if argument.returns_bytes:
            yield f"ob_get_block_into(&reply_, {argument.name}, {argument.name}_size_);"
    yield "return ob_reader_finished(&reply_) ? result_ : ob_session_refuse_reply();"


def is_handwritten(call: Call) -> bool:
    return call.is_public and (call.kind == "local" or call.has("client"))


def header(api: Api) -> Iterator[str]:
    yield from ("#pragma once", '#include "client/session/commands.h"', '#include "generated/calls.h"')
    for call in api.calls.values():
        if call.crosses_wire:
            head, parameters = encoder_head(call)
            yield f"{head}({', '.join(parameters)});"
        if is_handwritten(call):
            yield f"CUresult ob_{call.name}({', '.join([THREAD, *call.prototype.declarations])});"


def encoders(api: Api) -> Iterator[str]:
    for name in ("generated/client_calls", "client/session/memo", "client/session/session", "client/model/stream"):
        yield f'#include "{name}.h"'
    for call in api.calls.values():
        if call.crosses_wire:
            if call.kind == "posted":  # In a file this large, the compiler inlines little by itself.
                yield "__attribute__((flatten))"
            yield from function(*encoder_head(call), encoder_body(call))
