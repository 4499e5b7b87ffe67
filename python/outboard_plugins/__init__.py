"""What Outboard adds to the frameworks in a job's own interpreter, which need not have the `outboard` package.

A plug-in is imported only after the program has imported the module that it changes.
"""

import os

from .imports import when_imported

__all__ = ["start", "when_imported"]

_has_started = False


def start() -> None:
    """Does what the environment asks for. Only the first call counts."""
    global _has_started
    if _has_started:
        return
    _has_started = True
    if os.environ.get("OUTBOARD_RELAXED") == "1":
        pass
