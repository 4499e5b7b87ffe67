"""What the words in api/cuda mean, as far as that can be told without the headers. api/README.md explains them."""

import re
from dataclasses import replace
from pathlib import Path

from . import annotations
from .annotations import Annotation

# What a call costs in ordinary use, cheapest first.
COSTS = {
    "local": "No message.",
    "posted": "Queued, with no wait, when it is sure to succeed. Otherwise it waits, and gets the driver's own error.",
    "cached": "Waits the first time that the answer is needed, unless another call brought it. After that, no message.",
    "learned": "Waits the first time. Posted once a call like it has succeeded.",
    "blocking": "Waits if there is unfinished work to wait for. Otherwise no message.",
    "varies": "Depends on the arguments or on earlier calls, as the note says.",
    "waited": "Always waits.",
    "unsupported": "Names itself once on stderr, and returns `CUDA_ERROR_NOT_SUPPORTED`.",
}
# What the client cannot know, and so waits for.
REASONS = {
    "data": "It reads device memory.",
    "finish": "It promises that work has finished, or says whether it has.",
    "value": "The driver chooses the value that it returns.",
    "state": "It reads something that the GPU, the driver or another process changes.",
    "room": "Only the driver knows whether it fits.",
    "verdict": "Only the driver can tell whether it succeeds.",
    "others": "Another process may rely on its effect as soon as it returns.",
}
USUAL_REASONS = {"cached": "value", "learned": "verdict", "blocking": "finish"}
RUN_TIME_FLAGS = ("syncs", "express", "polls", "blind")  # these are fields of ob_op_facts
ENTRY_FLAGS = frozenset({"early", "unlocked"})
FLAGS = {"client", "server", "work", "always", "flat", "essential", "recorded", *ENTRY_FLAGS, *RUN_TIME_FLAGS}
SETTINGS = {"op", "encoder", "owner", "destroys", "changes", "required", "revision", "carries", "why"}
USUAL_ENCODERS = {"posted": "submit", "learned": "submit", "cached": "recall"}


def callee(note: Annotation) -> str:
    """The function that a restatement calls."""
    return note.restatement.partition("(")[0]


def encoder(note: Annotation) -> str:
    """The verb in the name of an operation's encoder."""
    return note.settings.get("encoder", USUAL_ENCODERS.get(note.kind, "call"))


def reasons(note: Annotation) -> list[str]:
    """Why it may wait in ordinary use."""
    return re.findall(r"[^,]+", note.settings.get("why", USUAL_REASONS.get(note.kind, "")))


def completed(note: Annotation, notes: dict[str, Annotation]) -> Annotation:
    """A restatement that gives no cost takes it from the function that it calls, with that one's way of entering."""
    if note.kind:
        return note
    if callee(note) not in notes or callee(note) == note.name:
        raise note.error("needs a cost, because it does not restate another driver function")
    other = completed(notes[callee(note)], notes)
    settings = {key: value for key, value in other.settings.items() if key == "why"} | note.settings
    comment = note.comment or other.comment
    return replace(note, kind=other.kind, flags=other.flags & ENTRY_FLAGS, settings=settings, comment=comment)


def check(note: Annotation, next_number: int) -> None:
    if note.kind not in COSTS:
        raise note.error(f"unknown cost {note.kind}")
    if note.flags - FLAGS:
        raise note.error(f"unknown word {min(note.flags - FLAGS)}")
    if note.kind == "varies" and not note.comment:
        raise note.error("needs a comment that says how its cost varies")
    if unknown := set(reasons(note)) - set(REASONS):
        raise note.error(f"unknown reason {min(unknown)}: the reasons are {', '.join(REASONS)}")
    may_wait = note.kind in ("waited", "varies") or re.search(r"\bwaits?\b", note.comment)
    if may_wait and note.name.startswith("cu") and not reasons(note):
        raise note.error(f"can wait, and so needs a reason: why={'|'.join(REASONS)}")
    if note.restatement and "client" in note.flags:
        raise note.error("is either restated or written by hand, not both")
    if note.restatement and not re.fullmatch(r"\w+(\(.*\))?", note.restatement):
        raise note.error(f"cannot read the restatement {note.restatement}")
    if encoder(note) not in ("call", "recall", "submit"):
        raise note.error(f"unknown encoder {encoder(note)}")
    is_generated = note.kind != "unsupported" and not note.restatement and "client" not in note.flags
    costs = ("waited", "cached", "learned", *(["posted"] if "destroys" in note.settings else []))
    if is_generated and note.name.startswith("cu") and (note.kind not in costs or "encoder" in note.settings):
        raise note.error(
            "a generated function is `waited`, `cached`, `learned`, or `posted` if it `destroys`; "
            "any other needs a `client` function"
        )
    if (is_generated or "server" in note.flags or "op" in note.settings) and not note.settings.get("op", "").isdigit():
        raise note.error(f"crosses the wire, and so needs a number: the next is op={next_number}")


def read_types(root: Path) -> dict[str, Annotation]:
    written = annotations.read((root / "api/cuda").glob("*.api"))
    return {name: note for name, note in written.items() if note.kind == "type"}


def read(root: Path) -> dict[str, Annotation]:
    """The lines about functions."""
    lines = annotations.read((root / "api/cuda").glob("*.api"))
    written = {name: note for name, note in lines.items() if note.kind != "type"}
    notes = {name: completed(note, written) for name, note in written.items()}
    numbered: dict[int, str] = {}
    for note in notes.values():
        if note.settings.get("op", "").isdigit():
            holder = numbered.setdefault(int(note.settings["op"]), note.name)
            if holder != note.name:
                raise note.error(f"op={note.settings['op']} is the number of {holder}")
    for note in notes.values():
        check(note, max(numbered, default=-1) + 1)
    return notes


def included_headers(root: Path) -> list[str]:
    """The headers in the `#include` lines of the annotations, which declare what those mention."""
    text = "".join(path.read_text(encoding="utf-8-sig") for path in (root / "api/cuda").glob("*.api"))
    return sorted(set(re.findall(r'^#include "([^"]+)"', text, re.MULTILINE)))
