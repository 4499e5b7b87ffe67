"""Rewrites the end of the page of functions from the annotations: python -m generator.cuda_docs PAGE"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from . import annotations

MARK = "<!-- `make docs` writes the rest of this page. -->\n"
KINDS = ("local", "cached", "posted", "waited", "unsupported")


def tables() -> Iterator[str]:
    notes = annotations.read((Path(__file__).parents[1] / "cuda").glob("*.api"))
    groups: dict[tuple[str, int, str], list[str]] = defaultdict(list)
    totals: Counter[str] = Counter()
    for name, note in sorted(notes.items()):
        if name.startswith("cu"):
            meant = notes[note.settings["of"]] if note.kind == "alias" else note
            reason = f": {meant.comment}" if meant.kind == "unsupported" and meant.comment else ""
            groups[note.topic, KINDS.index(meant.kind), reason].append(name)
            totals[meant.kind] += 1
    yield f"Of {totals.total()} functions, {totals['unsupported']} are unsupported."
    yield from ("", "| topic | kind | functions |", "|---|---|---|")
    for (topic, kind, reason), names in sorted(groups.items()):
        yield f"| {topic.replace('_', ' ')} | {KINDS[kind]}{reason} | {', '.join(names)} |"


def rewritten(page: Path) -> str:
    written, mark, _ = page.read_text().partition(MARK)
    if not mark:
        sys.exit(f"{page} lacks the line {MARK.strip()}")
    return "\n".join([written + mark, *tables(), ""])


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.write_text(rewritten(target))
