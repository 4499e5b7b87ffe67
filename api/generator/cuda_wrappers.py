"""Wrappers that try a driver function more than once, for the lists in api/wrappers.api.

Each list becomes a header with `wrapped_NAME` for each function, and `install_wrappers`, which puts them in
`ob_driver`. The file that includes it first defines:

    attempts                                   what one call keeps between its attempts; it starts as zeroes
    bool begin_attempt(attempts *, ob_op)      false to fail this attempt as out of memory, without the driver
    bool tries_again(attempts *, CUresult)     called after each attempt
"""

from collections.abc import Iterator

from .annotations import Annotation
from .cuda_model import Api
from .output import function


def header(api: Api, wrapper: Annotation) -> Iterator[str]:
    names = wrapper.settings["functions"].strip("[]").split()
    yield "static ob_driver_functions unwrapped;"
    for name in names:
        if name not in api.calls:
            raise wrapper.error(f"no header declares {name}")
        prototype = api.calls[name].prototype
        body = [
            "attempts attempts_ = {0};",
            "CUresult result_;",
            f"do result_ = begin_attempt(&attempts_, OB_OP_{name})",
            f"    ? unwrapped.{name}({', '.join(prototype.names)}) : CUDA_ERROR_OUT_OF_MEMORY;",
            "while (tries_again(&attempts_, result_));",
            "return result_;",
        ]
        yield from function(f"static CUresult wrapped_{name}", prototype.declarations, body)
    installing = ["unwrapped = ob_driver;", *(f"ob_driver.{name} = wrapped_{name};" for name in names)]
    yield from function("static void install_wrappers", [], installing)
