"""Generates the NVML shim's code: python -m generator.nvml COMPILER NVML_INCLUDE OUTPUT_FOLDER"""

import sys
from collections.abc import Iterator
from pathlib import Path

from . import nvml_model, output
from .annotations import AnnotationError
from .nvml_model import Api, Initializer


def header(api: Api) -> Iterator[str]:
    yield from ("#pragma once", "#include <nvml.h>", '#include "protocol/nvml.h"', "enum {")
    yield from (f"    OB_{function.prototype.name}," for function in api.functions)
    yield from ("    OB_NVML_FUNCTION_COUNT", "};")
    yield "extern const ob_nvml_function ob_nvml_functions[OB_NVML_FUNCTION_COUNT]; /* sorted by name */"
    yield "const char *ob_nvml_error_name(nvmlReturn_t result);"


def initializers(member: str, structs: list[Initializer]) -> Iterator[str]:
    for index, struct in enumerate(structs):
        yield f"     .{member}s[{index}] = {{{', '.join(f'.{name} = {value}' for name, value in struct.items())}}},"
    yield f"     .{member}_count = {len(structs)},"


def table(api: Api) -> Iterator[str]:
    yield '#include "nvml_functions.h"'
    longest = max((function.prototype.name for function in api.functions), key=len)
    yield f'_Static_assert(sizeof "{longest}" <= OB_NVML_MAX_NAME, "names fit in a message");'
    yield "const ob_nvml_function ob_nvml_functions[] = {"
    for function in api.functions:
        refused = function.kind in ("refused", "local")
        yield f'    {{.name = "{function.prototype.name}", .refused = {str(refused).lower()},'
        yield f"     .is_unchanging = {str(function.is_unchanging).lower()},"
        yield from initializers("slot", function.slots)
        yield from initializers("field", function.fields)
        yield "    },"
    yield "};"
    cases = [
        f'case {name}: return "{name.removeprefix("NVML_").removeprefix("ERROR_").replace("_", " ").title()}";'
        for name in api.errors
        if name != "NVML_ERROR_UNKNOWN"
    ]
    body = ["switch (result) {", *cases, 'default: return "Unknown Error";', "}"]
    yield from output.function("const char *ob_nvml_error_name", ["nvmlReturn_t result"], body)


def client(api: Api) -> Iterator[str]:
    yield from ('#include "client/nvml/call.h"', '#include "nvml_functions.h"')
    for function in api.functions:
        if function.kind in ("query", "refused"):
            prototype = function.prototype
            addresses = [f"(void *){'' if each.depth else '&'}{each.name}" for each in prototype.parameters]
            call = f"return ob_nvml_call(OB_{prototype.name}, (void *[]){{{', '.join(addresses) or 'NULL'}}});"
            yield from output.function(f"OB_EXPORT nvmlReturn_t {prototype.name}", prototype.declarations, [call])


def server(api: Api) -> Iterator[str]:
    yield from ('#include "nvml_functions.h"', '#include "server/nvml/library.h"')
    cases = []
    for function in api.functions:
        name = function.prototype.name
        # The one function that returns no code is the worker's to call.
        if function.kind in ("query", "custom") and name != "nvmlErrorString":
            arguments = ", ".join(
                f"slots[{index}]" if parameter.depth else f"*({parameter.type} *)slots[{index}]"
                for index, parameter in enumerate(function.prototype.parameters)
            )
            cases.append(f"case OB_{name}: return ((__typeof__({name}) *)entry)({arguments});")
    body = ["switch (index) {", *cases, "default: return NVML_ERROR_FUNCTION_NOT_FOUND;", "}"]
    yield from output.function(
        "nvmlReturn_t ob_nvml_invoke", ["size_t index", "void *entry", "void *const *slots"], body
    )


FILES = {"nvml_functions.h": header, "nvml_functions.c": table, "nvml_client.c": client, "nvml_server.c": server}


def main() -> None:
    compiler, include, folder = sys.argv[1:]
    try:
        api = nvml_model.load(compiler, Path(__file__).resolve().parents[1] / "nvml", include)
    except AnnotationError as error:
        sys.exit(str(error))
    for name, generate in FILES.items():
        output.write(Path(folder) / name, generate(api))


if __name__ == "__main__":
    main()
