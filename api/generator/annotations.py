"""Reads .api files: a line a function, `NAME KIND WORD... KEY=VALUE... = RESTATEMENT`, with comments after `#`.
An indented line continues the one before, and a word may have spaces inside square brackets."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path


class AnnotationError(Exception):
    """A mistake in the annotations; the message says where."""


@dataclass(frozen=True)
class Annotation:
    name: str
    kind: str
    flags: frozenset[str]
    settings: dict[str, str]
    restatement: str
    comment: str
    topic: str
    place: str

    def error(self, message: str) -> AnnotationError:
        return AnnotationError(f"{self.place}: {self.name}: {message}")


def joined_lines(path: Path) -> list[tuple[int, str]]:
    lines: list[tuple[int, str]] = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        if line[:1].isspace() and lines:
            number, before = lines.pop()
            line = before.partition("#")[0] + line
        lines.append((number, line))
    return lines


def read(paths: Iterable[Path]) -> dict[str, Annotation]:
    found: dict[str, Annotation] = {}
    for path in sorted(paths):
        for number, line in joined_lines(path):
            code, _, comment = line.partition("#")
            code, _, restatement = (part.strip() for part in code.partition(" = "))
            words = re.findall(r"(?:\[[^\]]*\]|\S)+", code)
            if not words:
                continue
            place = f"{path}:{number}"
            if len(words) < 2 and not restatement:
                raise AnnotationError(f"{place}: {words[0]} has no kind")
            flags = frozenset(word for word in words[2:] if "=" not in word)
            settings = dict(word.split("=", 1) for word in words[2:] if "=" in word)
            kind = "".join(words[1:2])
            annotation = Annotation(words[0], kind, flags, settings, restatement, comment.strip(), path.stem, place)
            if annotation.name in found:
                raise annotation.error(f"already annotated at {found[annotation.name].place}")
            found[annotation.name] = annotation
    return found


def check_coverage(annotations: dict[str, Annotation], declared: Collection[str]) -> None:
    """Every declared function has an annotation, and every annotation a function."""
    for name, annotation in annotations.items():
        if name not in declared:
            raise annotation.error("no header declares it")
    missing = [name for name in declared if name not in annotations]
    if missing:
        raise AnnotationError(f"no annotation for: {' '.join(missing)}")
