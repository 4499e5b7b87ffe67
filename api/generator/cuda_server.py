"""The worker's side of each driver function: a decoder that checks what it reads, calls, and encodes the results."""

from collections.abc import Iterator

from .cuda_model import Api, Argument, Call
from .cuda_structs import Site, block_size
from .output import function


def is_handwritten(call: Call) -> bool:
    return call.crosses_wire and (call.has("server") or not call.is_public)


def writable_declaration(argument: Argument) -> str:
    parameter = argument.parameter
    return parameter.declaration if parameter.depth > 1 else parameter.declaration.removeprefix("const ")


def read_site(site: Site) -> str:
    """The client's pointer is overwritten before anything could follow it."""
    return f"{site.path} = ob_get_block_of(in_, {block_size(site)});" if site.role == "in" else ""


def check_site(site: Site) -> str:
    refusal = "ob_call_refuse(call_, CUDA_ERROR_INVALID_VALUE);"
    return {
        "valid": f"if (!({site.detail})) {refusal}",
        "null": f"if ({site.path} != NULL) {refusal}",
        "in": f"if ({site.path} == NULL && ({site.detail}) != 0) {refusal}",
        "accept": f"ob_call_refuse(call_, {site.detail}(&{site.path}));",
    }.get(site.role, "")


def import_site(site: Site) -> str:
    if site.role in ("handle", "weak"):
        return f"ob_call_import_all(call_, OB_HANDLE_{site.detail}, (void *)&{site.path}, sizeof(void *));"
    return f"{site.path} = NULL;" if site.role == "cleared" else ""


def export_site(site: Site) -> str:
    if site.role in ("null", "cleared", "in"):
        return f"{site.path} = NULL;"
    return {
        "handle": f"ob_call_export_all(call_, OB_HANDLE_{site.detail}, &{site.path}, sizeof(void *), 0, false);",
        "weak": f"ob_call_export_weak(call_, OB_HANDLE_{site.detail}, &{site.path});",
        "issue": f"if (result_ == CUDA_SUCCESS) ob_call_refuse(call_, {site.detail}(&{site.path}));",
    }.get(site.role, "")


def read_arguments(call: Call) -> Iterator[str]:
    for argument in call.arguments:
        name, declaration = argument.name, writable_declaration(argument)
        if argument.mode == "string":
            yield f"{declaration} = ob_get_string(in_);"
        elif argument.sends_bytes:
            yield f"size_t {name}_size_;"
            yield f"{declaration} = ob_get_block(in_, &{name}_size_);"
        elif argument.returns_bytes:
            yield f"const bool {name}_wanted_ = ob_get_word(in_) != 0;"
        elif argument.mode == "handle":
            yield f"const ob_handle {name}_handle_ = ob_get_word(in_);"
        else:
            yield f"{declaration};"
            yield f"ob_get_value(in_, &{name}, sizeof {name});"
    # Single elements first: an array's count may be read through one of them.
    for argument in sorted(call.arguments, key=lambda argument: argument.count != "1"):
        if argument.mode in ("in", "inout"):
            yield f"{argument.name} = ob_expect_size(in_, {argument.name}, {argument.name}_size_, {argument.size});"
    for argument in call.inputs:
        yield from argument.visit(read_site)
    yield "if (ob_unlikely(!ob_reader_finished(in_))) return ob_call_malformed(call_);"


def prepare_arguments(call: Call) -> Iterator[str]:
    for argument in call.arguments:
        name, kind = argument.name, f"OB_HANDLE_{argument.handle_type}"
        if argument.mode == "handle":
            yield f"{writable_declaration(argument)} = ob_call_import(call_, {kind}, {name}_handle_);"
        elif argument.mode == "inout":
            yield f"if ({name}) {name} = ob_call_scratch(call_, {name}, {name}_size_);"
        elif argument.returns_bytes:
            yield f"{writable_declaration(argument)} = NULL;"
            yield f"const size_t {name}_size_ = {argument.size};"
            yield f"if ({name}_wanted_) {name} = ob_call_scratch(call_, NULL, {name}_size_);"
        if argument.handle_type and argument.sends_bytes:
            yield f"ob_call_import_all(call_, {kind}, {name}, {name}_size_);"
    for argument in call.required:
        yield f"if ({argument.name} == NULL && {argument.size} > 0) ob_call_refuse(call_, CUDA_ERROR_INVALID_VALUE);"
    for argument in call.inputs:
        yield from argument.visit(check_site)
        yield from argument.visit(import_site)
    yield "if (ob_unlikely(call_->refusal != CUDA_SUCCESS)) return call_->refusal;"


def write_results(call: Call) -> Iterator[str]:
    settings = call.annotation.settings
    owner = {"": "0", "context": "call_->context"}.get(settings.get("owner", ""), f"{settings.get('owner')}_handle_")
    if "destroys" in settings:
        yield f"if (result_ == CUDA_SUCCESS) ob_handles_remove({settings['destroys']}_handle_);"
    if not call.has("always"):
        yield "if (result_ != CUDA_SUCCESS) return result_;"
    for argument in filter(lambda argument: argument.returns_bytes, call.arguments):
        name, size = argument.name, f"{argument.name}_size_"
        if argument.mode == "text":
            size = f"ob_text_size({name}, {size})"
        elif argument.used:
            size = f"ob_min({size}, {argument.size_of(argument.used)})"
        if argument.handle_type:
            is_new = "true" if argument.mode == "new" else "false"
            yield f"ob_call_export_all(call_, OB_HANDLE_{argument.handle_type}, {name}, {size}, {owner}, {is_new});"
        yield from argument.visit(export_site, size, follows=False)
        yield f"ob_call_reply(call_, {name}, {size});"
    yield "return result_;"


def decoder_body(call: Call) -> Iterator[str]:
    yield "ob_reader *in_ = &call_->arguments;"
    yield from read_arguments(call)
    yield from prepare_arguments(call)
    callee = f"ob_serve_{call.name}" if is_handwritten(call) else f"ob_driver.{call.name}"
    yield f"CUresult result_ = {callee}({', '.join(call.prototype.names)});"
    yield from write_results(call)


def header(api: Api) -> Iterator[str]:
    yield from ("#pragma once", '#include "generated/calls.h"')
    public = [call.name for call in api.calls.values() if call.is_public]
    yield "#define OB_DRIVER_FUNCTIONS(X) " + " ".join(f"X({name})" for name in public)
    for call in filter(is_handwritten, api.calls.values()):
        yield f"CUresult ob_serve_{call.name}({', '.join(call.prototype.declarations) or 'void'});"


def decoders(api: Api) -> Iterator[str]:
    for name in ("server/core/call", "server/core/driver", "server/core/handles"):
        yield f'#include "{name}.h"'
    yield from api.includes("server")
    calls = [call for call in api.calls.values() if call.crosses_wire]
    for call in calls:
        yield from function(f"static CUresult decode_{call.name}", ["ob_call *call_"], decoder_body(call))
    yield "const ob_decoder ob_decoders[OB_OP_COUNT] = {"
    yield from (f"    [OB_OP_{call.name}] = decode_{call.name}," for call in calls)
    yield "};"
