"""Rewrites the end of the page of functions from the annotations: python -m generator.cuda_docs PAGE"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from . import cuda_annotations
from .cuda_annotations import COSTS, REASONS, reasons

MARK = "<!-- `make docs` writes the rest of this page. -->\n"


def tables() -> Iterator[str]:
    notes = [
        note for name, note in sorted(cuda_annotations.read(Path(__file__).parents[2]).items()) if name[:2] == "cu"
    ]
    yield from ("| cost | functions | meaning |", "|---|---:|---|")
    for cost, meaning in COSTS.items():
        yield f"| {cost} | {sum(note.kind == cost for note in notes)} | {meaning} |"
    yield from ("", "| reason | functions | why a call waits |", "|---|---:|---|")
    for reason, meaning in REASONS.items():
        yield f"| {reason} | {sum(reason in reasons(note) for note in notes)} | {meaning} |"
    groups: dict[tuple[str, int, str, str], list[str]] = defaultdict(list)
    for note in notes:
        groups[note.topic, list(COSTS).index(note.kind), ", ".join(reasons(note)), note.comment].append(note.name)
    yield from ("", "| topic | cost | reason | functions | note |", "|---|---|---|---|---|")
    for (topic, rank, why, comment), names in sorted(groups.items()):
        yield f"| {topic.replace('_', ' ')} | {list(COSTS)[rank]} | {why} | {', '.join(names)} | {comment} |"


def rewritten(page: Path) -> str:
    written, mark, _ = page.read_text().partition(MARK)
    if not mark:
        sys.exit(f"{page} lacks the line {MARK.strip()}")
    return "\n".join([written + mark, *tables(), ""])


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.write_text(rewritten(target))
