"""The Python package's names and signatures."""

import inspect
import re
from inspect import Parameter

PROTOCOLS = {"__enter__", "__exit__", "__contains__", "__iter__", "__len__", "__getitem__", "__setitem__", "__call__"}
MADE_BY_PROGRAMS = {"Store", "Rows"}  # the package returns the others


def describe_call(name, function):
    """A line for each way to pass an argument, so that only a new optional one is an addition."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    is_named = [each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD) for each in parameters]
    needed = sum(named and each.default is Parameter.empty for each, named in zip(parameters, is_named, strict=True))
    own_name = name.split(".")[-1]
    yield f"{name}() needs {needed}", own_name
    for place, (each, named) in enumerate(zip(parameters, is_named, strict=True), 1):
        ways = [f"argument {place}"] if each.kind <= Parameter.POSITIONAL_OR_KEYWORD else []
        ways += [f"{each.name}="] if each.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY) else []
        default = f", by default {each.default!r}" if each.default is not Parameter.empty else ""
        way = " or ".join(ways) + default if named else f"any {each.kind.description}"
        yield f"{name}() takes {way}", each.name if each.kind == Parameter.KEYWORD_ONLY else own_name


def describe_class(name, class_):
    bases = [base.__name__ for base in class_.__mro__[1:] if issubclass(base, Exception) and base is not Exception]
    yield from ((f"{name} derives from {base}", base) for base in bases)
    yield from [(f"{name} derives from dict", name)] if issubclass(class_, dict) else []
    if hasattr(class_, "_fields"):
        yield f"{name} unpacks as {', '.join(class_._fields)}", name
    if name in MADE_BY_PROGRAMS:
        yield from describe_call(name, class_)
    assigned = re.findall(r"\bself\.(\w+)(?=[\w., ]* = )", inspect.getsource(class_))
    for member in {*vars(class_), *inspect.get_annotations(class_), *assigned}:
        if member in PROTOCOLS or not member.startswith("_"):
            if member not in PROTOCOLS and callable(getattr(class_, member, None)):
                yield from describe_call(f"{name}.{member}", getattr(class_, member))
            else:
                yield f"{name}.{member}", name.lower() if member in PROTOCOLS else member


def test_all_that_is_public_is_listed(outboard):
    assert {name for name in vars(outboard) if not name.startswith("_")} == set(outboard.__all__)


def test_the_package_is_as_pinned(outboard, hold):
    members = {name: getattr(outboard, name) for name in outboard.__all__}
    describers = {name: describe_class if inspect.isclass(each) else describe_call for name, each in members.items()}
    hold("python", [fact for name, each in members.items() for fact in describers[name](name, each)])
