"""Writes generated files."""

from collections.abc import Iterable
from pathlib import Path

NOTICE = "/* Generated from the annotations in api/. Do not edit. */"


def write(path: Path, lines: Iterable[str]) -> None:
    """Leaves an unchanged file alone, so that nothing is rebuilt for it."""
    text = "\n".join([NOTICE, *lines, ""])
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def function(head: str, parameters: Iterable[str], body: Iterable[str]) -> list[str]:
    return [f"{head}({', '.join(parameters) or 'void'})", "{", *(f"    {line}" for line in body), "}", ""]
