"""Writes an encoder for each command that has a decoder: python encoders.py COMPILER CUDA_INCLUDE OUTPUT"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from generator import cuda_model, output
from generator.cuda_model import Api, Argument, Call
from generator.cuda_server import writable_declaration
from generator.cuda_structs import Site, block_size

# What the handles that our own commands take untranslated usually are, by their names. The rest name something new.
UNTRANSLATED = {"code": "CUmodule", "function": "CUfunction", "graph": "CUgraph", "stream": "CUstream"}


def usual_word(argument: Argument) -> str:
    """A C expression for a word of this argument that is likely to be accepted."""
    base = argument.parameter.base
    kind = argument.handle_type or (base == "ob_handle" and UNTRANSLATED.get(argument.name))
    if kind:
        return f"fuzz_newest(OB_HANDLE_{kind})"
    if base == "CUmemGenericAllocationHandle":
        return "fuzz_recent_address(0)"
    if (
        argument.mode == "value"
        and not argument.sites
        and re.search(r"(?i)size$|bytecount|^n$|width|height|pitch", argument.name)
    ):
        return "16"
    return {"ob_handle": "fuzz_new_name()", "CUdeviceptr": "fuzz_first_address()"}.get(base, "0")


def encoder_body(call: Call) -> Iterator[str]:
    """Values come first, then single elements, because an array's count is read from them."""
    for index, argument in sorted(enumerate(call.arguments), key=lambda each: (each[1].count != "1", each[0])):
        name, declaration = argument.name, writable_declaration(argument)
        if argument.mode == "string":
            yield f"fuzz_put_string({index});"
        elif argument.mode == "in" and argument.parameter.base == "CUdevResource" and argument.count == "1":
            yield f"fuzz_put_block({index}, SIZE_MAX, 0);"  # null: only bytes that the driver gave out would pass
        elif argument.sends_bytes:
            yield f"{declaration} = fuzz_put_block({index}, {argument.size}, {usual_word(argument)});"
        elif argument.returns_bytes:
            yield f"fuzz_put_value({index}, &(uint64_t){{0}}, sizeof(uint64_t), true);"
        else:
            yield f"{declaration};"
            yield f"fuzz_put_value({index}, &{name}, sizeof {name}, {usual_word(argument)});"

    def put_followed(site: Site) -> str:
        """What members point to counts as one more argument."""
        return (
            f"{site.path} = fuzz_put_block({len(call.arguments)}, {block_size(site)}, 0);" if site.role == "in" else ""
        )

    for argument in call.inputs:
        yield from argument.visit(put_followed, argument.size)


def encoders(api: Api) -> Iterator[str]:
    yield '#include "command_words.h"'
    calls = [call for call in api.calls.values() if call.crosses_wire]
    for call in calls:
        yield from output.function(f"static void encode_{call.name}", [], encoder_body(call))
    yield "void (*const fuzz_encoders[OB_OP_COUNT])(void) = {"
    yield from (f"    [OB_OP_{call.name}] = encode_{call.name}," for call in calls)
    yield "};"


if __name__ == "__main__":
    compiler, include, path = sys.argv[1:]
    output.write(Path(path), encoders(cuda_model.load(compiler, Path(__file__).parents[2], include)))
