"""The client's side of each driver function: its encoder, and `ob_NAME` unless that is written by hand."""

from collections.abc import Iterator

from . import cuda_annotations, cuda_ordinals
from .cuda_model import Api, Argument, Call
from .cuda_structs import Site, block_size
from .output import function

THREAD = "ob_thread *thread"


def encoder_head(call: Call) -> tuple[str, list[str]]:
    extra = {"call": [], "submit": ["ob_how how_"], "recall": ["uint64_t salt_"]}[call.encoder]
    return f"CUresult ob_{call.encoder}_{call.name}", [THREAD, *extra, *call.prototype.declarations]


def share_site(site: Site) -> str:
    scan = f"ob_host_memory_scan(thread, &{site.path}, sizeof {site.path})"
    return f"if ((result_ = {scan}) != CUDA_SUCCESS) return result_;" if site.role == "shared" else ""


def measure_site(site: Site) -> str:
    size = f"ob_block_wire_size({site.path}, {block_size(site)})"
    return f"followed_ = ob_min(followed_ + {size}, OB_WIRE_TOO_LARGE);" if site.role == "in" else ""


def put_site(site: Site) -> str:
    return f"ob_put_block(&at_, {site.path}, {block_size(site)});" if site.role == "in" else ""


def encoder_body(api: Api, call: Call) -> Iterator[str]:
    sizes = ["0"]
    puts: list[str] = []
    for argument in call.arguments:
        name = argument.name
        yield from cuda_ordinals.before_sending(api, argument)
        if argument.mode == "handle" and argument.handle_type == "CUstream":
            yield f"{name} = ob_stream_on_wire(thread, {name});"
        if argument.sends_bytes or argument.returns_bytes:
            yield f"const size_t {name}_size_ = {argument.size};"
        if argument.sends_bytes:
            sizes.append(f"ob_block_wire_size({name}, {name}_size_)")
            puts += cuda_ordinals.before_putting(api, argument, f"ob_put_block(&at_, {name}, {name}_size_);")
        elif argument.returns_bytes:
            sizes.append("OB_WORD")
            puts.append(f"ob_put_word(&at_, {name} != NULL);")
        else:
            sizes.append(f"ob_value_wire_size(sizeof {name})")
            puts.append(f"ob_put_value(&at_, &{name}, sizeof {name});")

    yield "CUresult result_;"
    for argument in call.inputs:
        yield from argument.visit(share_site)
    # What members point to comes after all the arguments, which tell the worker how much to expect.
    if measures := [line for argument in call.inputs for line in argument.visit(measure_site)]:
        yield from ("size_t followed_ = 0;", *measures)
        sizes.append("followed_")
        puts += [line for argument in call.inputs for line in argument.visit(put_site)]

    how = "how_" if call.encoder == "submit" else "OB_WAIT"
    yield "uint8_t *room_;"
    yield f"result_ = ob_command_begin(thread, {how}, OB_OP_{call.name}, {' + '.join(sizes)}, &room_);"
    yield "if (ob_unlikely(result_ != CUDA_SUCCESS)) return result_;"
    if puts or call.encoder == "submit":
        yield "uint8_t *at_ = room_;"  # a copy whose address no function keeps, so that it can stay in a register
    yield from puts
    if call.encoder == "submit":
        yield "if (ob_likely(how_ == OB_POST)) return ob_command_post(thread, at_);"
    yield "ob_reader reply_;"
    if call.encoder == "recall":
        yield "result_ = ob_memo_wait(thread, salt_, &reply_);"
    else:
        yield "result_ = ob_command_wait(thread, &reply_);"
    yield "if (result_ != CUDA_SUCCESS && reply_.at == reply_.end) return result_;"
    for argument in call.arguments:
        if argument.returns_bytes:
            yield f"ob_get_block_into(&reply_, {argument.name}, {argument.name}_size_);"
            yield from cuda_ordinals.after_receiving(api, argument)
    if call.has("work"):
        stream = next(argument.name for argument in call.arguments if argument.handle_type == "CUstream")
        yield f"if (result_ == CUDA_SUCCESS) ob_stream_note_work_by_handle(thread, {stream});"
    yield "return ob_reader_finished(&reply_) ? result_ : ob_session_refuse_reply(thread->session);"


def restated(api: Api, call: Call) -> str:
    callee, arguments = cuda_annotations.callee(call.annotation), ", ".join(call.prototype.names)
    if not call.alias:
        arguments = call.annotation.restatement.removeprefix(callee)[1:-1]
    return f"{'ob_' if callee in api.calls else ''}{callee}({', '.join(filter(None, ('thread', arguments)))})"


def named_argument(call: Call, setting: str) -> Argument:
    name = call.annotation.settings[setting]
    found = next((argument for argument in call.arguments if argument.name == name and argument.mode == "handle"), None)
    if found is None:
        raise call.annotation.error(f"{setting}={name} names no handle")
    return found


def name_call(call: Call) -> Iterator[str]:
    """C that hashes a learned call's arguments into `like_`, which is zero if one of its handles is unknown."""
    yield f"uint64_t like_ = ob_memo_name(thread, OB_OP_{call.name});"
    for argument in call.arguments:
        name = argument.name
        if argument.returns_bytes or argument.sites or (argument.handle_type and argument.mode != "handle"):
            raise call.annotation.error(f"cannot be learned, because {name} is more than plain bytes or one handle")
        if argument.sends_bytes:
            yield f"like_ = ob_memo_add(like_, {name}, {argument.size});"
        elif argument.mode == "handle":
            yield f"like_ = ob_record_state({name}) != 0 ? ob_memo_add(like_, &{name}, sizeof(void *)) : 0;"
        else:
            yield f"like_ = ob_memo_add(like_, &{name}, sizeof {name});"


def keep_records(call: Call) -> Iterator[str]:
    settings = call.annotation.settings
    if "changes" in settings:
        yield f"ob_record_note_change({named_argument(call, 'changes').name});"
    if "destroys" in settings:
        destroyed = named_argument(call, "destroys")
        yield f"if (result_ == CUDA_SUCCESS) ob_record_remove(OB_HANDLE_{destroyed.handle_type}, {destroyed.name});"
    if call.has("recorded"):
        made = next(argument for argument in call.arguments if argument.handle_type and argument.returns_bytes)
        owner = "(ob_node *)thread->context"
        if settings.get("owner") != "context":
            whole = named_argument(call, "owner")
            owner = f"ob_record_find(OB_HANDLE_{whole.handle_type}, {whole.name})"
        yield f"ob_node *owner_ = result_ == CUDA_SUCCESS && {made.name} != NULL ? {owner} : NULL;"
        record = f"OB_HANDLE_{made.handle_type}, ob_handle_of(*{made.name}), sizeof(ob_node), owner_, NULL"
        yield f"if (owner_ != NULL && ob_record_ensure({record}) == NULL) result_ = CUDA_ERROR_OUT_OF_MEMORY;"


def function_body(api: Api, call: Call) -> Iterator[str]:
    """Of a function that is not written by hand."""
    if call.annotation.restatement:
        yield f"return {restated(api, call)};"
        return
    cost, leading = call.annotation.kind, ["thread"]
    if cost == "cached":
        states = [f"ob_record_state({argument.name})" for argument in call.arguments if argument.mode == "handle"]
        leading.append(" + ".join(states) or "0")
    elif cost == "learned":
        yield from name_call(call)
        leading.append("ob_memo_how(thread, like_)")
    elif cost == "posted":
        destroyed = named_argument(call, "destroys")
        leading.append(f"ob_how_to_destroy(thread, OB_HANDLE_{destroyed.handle_type}, {destroyed.name})")
    yield f"CUresult result_ = ob_{call.encoder}_{call.name}({', '.join([*leading, *call.prototype.names])});"
    yield from keep_records(call)
    yield "return ob_memo_note(thread, like_, result_);" if cost == "learned" else "return result_;"


def functions(api: Api) -> Iterator[str]:
    for name in ("generated/client_calls", "client/model/memo", "client/model/posting", "client/session/records"):
        yield f'#include "{name}.h"'
    yield from api.includes("client")
    for call in api.calls.values():
        if call.is_public and call.is_supported and not call.has("client"):
            yield from function(
                f"CUresult ob_{call.name}", [THREAD, *call.prototype.declarations], function_body(api, call)
            )


def header(api: Api) -> Iterator[str]:
    yield from ("#pragma once", '#include "client/model/commands.h"', '#include "generated/calls.h"')
    for call in api.calls.values():
        if call.crosses_wire:
            head, parameters = encoder_head(call)
            yield f"{head}({', '.join(parameters)});"
        if call.is_public and call.is_supported:
            yield f"CUresult ob_{call.name}({', '.join([THREAD, *call.prototype.declarations])});"


def encoders(api: Api) -> Iterator[str]:
    for name in ("generated/client_calls", "client/model/memo", "client/model/device", "client/model/stream"):
        yield f'#include "{name}.h"'
    yield from api.includes("client")
    for call in api.calls.values():
        if call.crosses_wire:
            if call.encoder == "submit":  # In a file this large, the compiler inlines little by itself.
                yield "__attribute__((flatten))"
            yield from function(*encoder_head(call), encoder_body(api, call))
