"""What Outboard adds to the frameworks in a job's own interpreter, which need not have the `outboard` package.

A plug-in is imported only after the program has imported the module that it changes.
"""

import os
import sys

from .imports import when_imported

Version = tuple[int, int]

_has_started = False
_said: set[str] = set()


def step_aside(what: str, reason: str) -> None:
    """Tells the user, once."""
    line = f"outboard: --relaxed does not speed up {what}, because {reason}"
    if line not in _said and sys.stderr is not None:
        _said.add(line)
        print(line, file=sys.stderr)


def _plug_in(name: str, what: str, module: str, oldest: Version, newest: Version) -> None:
    package = module.partition(".")[0]

    def install(_: object) -> None:
        version = str(getattr(sys.modules[package], "__version__", "unknown"))
        numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())
        if not oldest <= numbers <= newest:
            known = "{}.{} to {}.{}".format(*oldest, *newest)
            step_aside(what, f"it knows {package} {known}, and this is {version}")
            return
        try:
            __import__(f"{__name__}.{name}", fromlist=["install"]).install()
        except (ImportError, AttributeError) as error:
            step_aside(what, f"this {package} {version} is not as it expects ({error})")

    when_imported(module, install)


def start() -> None:
    """Does what the environment asks for. Only the first call counts."""
    global _has_started
    if _has_started:
        return
    _has_started = True
    if os.environ.get("OUTBOARD_RELAXED", "").lower() not in ("", "0", "no", "off", "false"):
        _plug_in("printing", "printing tensors", "torch", (2, 6), (2, 16))
        _plug_in("generate", "generate", "transformers.generation.utils", (5, 17), (5, 27))
