"""Device ordinals and allocation handles differ between the program and each of several servers. These statements put
an encoder's arguments in the server's terms, and its results back in the program's."""

import re
from collections.abc import Iterator
from functools import cache

from . import headers
from .cuda_model import Api, Argument, Call

LOCATION, ALLOCATION = "CUmemLocation", "CUmemGenericAllocationHandle"
NUMBERS = {"CUdevice": "device", ALLOCATION: "id"}
SESSION = "thread->session"


@cache
def members_of(text: str) -> dict[str, list[headers.Parameter]]:
    """Of the driver's structs. Those of our own commands are translated by hand."""
    return headers.struct_members("".join(f"{s};" for s in headers.statements(text) if re.search(r"\bCU\w+$", s)))


def paths(api: Api, type_name: str) -> Iterator[tuple[str, str]]:
    """The path to each part of a type that must be translated, and that part's type."""
    if type_name in (LOCATION, *NUMBERS):
        yield "", type_name
        return
    for member in members_of(api.text).get(type_name, ()):
        for path, found in paths(api, member.base):
            yield ".".join(filter(None, (member.name + "->" * member.depth, path))), found


def locations(api: Api, argument: Argument, size: str) -> Iterator[str]:
    """For each location in an array: the array's size, its element's size and the offset, as arguments in C."""
    base = argument.parameter.base
    for path, found in paths(api, base):
        if found == LOCATION and "->" not in path and not is_left_alone(api, argument):
            yield f"{size}, sizeof({base}), {f'offsetof({base}, {path})' if path else 0}"


def is_left_alone(api: Api, argument: Argument) -> bool:
    """True of all but one number, and structs that hold just one location."""
    parts = list(paths(api, argument.parameter.base))
    if argument.parameter.base in NUMBERS:
        return argument.sends_bytes or argument.count != "1"
    return len(parts) != 1 or parts[0][1] != LOCATION


def check(api: Api, call: Call) -> None:
    for argument in call.arguments if call.is_public and not call.has("client") else ():
        if is_left_alone(api, argument) and any(paths(api, argument.parameter.base)):
            raise call.annotation.error(f"{argument.name} holds device ordinals: translate them by hand, or refuse it")


def before_sending(api: Api, argument: Argument) -> Iterator[str]:
    name, base = argument.name, argument.parameter.base
    if argument.mode == "value" and base in NUMBERS:
        yield f"{name} = ob_{NUMBERS[base]}_to_wire({SESSION}, {name});"
    for where in locations(api, argument, "1") if argument.mode == "value" else ():
        yield f"ob_locations_to_wire({SESSION}, &{name}, {where});"


def before_putting(api: Api, argument: Argument, put: str) -> Iterator[str]:
    """`put` copies the argument's bytes into the command, where they can be changed."""
    places = list(locations(api, argument, f"{argument.name}_size_"))
    if places:
        yield f"uint8_t *{argument.name}_copy_ = {argument.name} != NULL ? at_ + OB_WORD : NULL;"
    yield put
    yield from (f"ob_locations_to_wire({SESSION}, {argument.name}_copy_, {where});" for where in places)


def after_receiving(api: Api, argument: Argument) -> Iterator[str]:
    name, base = argument.name, argument.parameter.base
    if base in NUMBERS and not is_left_alone(api, argument):
        yield f"if (result_ == CUDA_SUCCESS && {name}) *{name} = ob_{NUMBERS[base]}_from_wire({SESSION}, *{name});"
    for where in locations(api, argument, f"{name}_size_"):
        yield f"if (result_ == CUDA_SUCCESS) ob_locations_from_wire({SESSION}, {name}, {where});"
