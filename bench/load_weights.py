#!/usr/bin/env python3
"""Times the loading of the load-weights workload over a slow link: with an empty cache, then from new processes.

The clock starts once a context exists, and stops when a value of the last tensor has come back.
docs/internals/benchmarks.md has more.
"""

# PyTorch is untyped here, and need not be installed where the types are checked.
# mypy: disable-error-code="import-not-found"

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import one_shot
from one_shot import Runs
from processes import Process, Testbed
from subject import open_replies, read_counters
from workloads import random_weights, seeded_torch

NATIVE, FIRST, SECOND, IN_PLACE = "native", "first load", "second load", "second load, into allocated tensors"
TARGETS = {FIRST: 1.0, SECOND: 0.05}  # as shares of the raw bytes' time on the link
SETTLE_SECONDS = 1


def measure_this_process(options: argparse.Namespace) -> None:
    reply = open_replies()
    torch, weights = seeded_torch(), random_weights(options.tensors)
    reply()
    if not sys.stdin.readline():
        return
    places = [torch.empty_like(w, device="cuda") for w in weights] if options.subject == IN_PLACE else []
    torch.ones(1).cuda().item()
    before, started = read_counters(), time.perf_counter()
    loaded = [place.copy_(w) for place, w in zip(places, weights, strict=False)] or [w.cuda() for w in weights]
    loaded[-1][-1].item()
    seconds, after = time.perf_counter() - started, read_counters()

    # Sums are compared where they can be computed, since reading all back would take as long as the first load.
    if options.driver:
        right = all(torch.equal(there.cpu(), here) for there, here in zip(loaded, weights, strict=True))
    else:
        sums = [torch.stack([w.view(torch.int32).sum() for w in each]).cpu() for each in (loaded, weights)]
        right = torch.equal(*sums)
    run = {"seconds": seconds, "bytes": sum(w.nbytes for w in weights), "right": right}
    if before and after:
        waits = Counter(after["round_trips_by_function"]) - Counter(before["round_trips_by_function"])
        run |= {"bytes_sent": after["bytes_sent"] - before["bytes_sent"], "round_trips": waits}
    reply(**run)


def start_subjects(testbed: Testbed, scratch: Path, options: argparse.Namespace) -> dict[str, Process]:
    through = [*one_shot.start_link(testbed, scratch / "key", options), "--"]
    command = [sys.executable, __file__, "--tensors", options.tensors]
    command += ["--driver", options.driver] if options.driver else []
    names = [FIRST, SECOND, IN_PLACE] if options.driver else [NATIVE, FIRST, SECOND, IN_PLACE]
    return {
        name: testbed.start(f"run-{number}", [*(through if name != NATIVE else []), *command, "--subject", name])
        for number, name in enumerate(names)
    }


def print_table(runs: Runs, mbit: float) -> None:
    raw = runs[FIRST]["bytes"] * 8 / (mbit * 1e6) if mbit else None
    print("| load-weights | seconds | of the raw time | target | MB sent | round trips | bytes |")
    print("|---|---:|---:|---:|---:|---|---|")
    if raw:
        print(f"| raw bytes at {mbit:g} Mbit/s | {raw:.3f} | 1.000 | | {runs[FIRST]['bytes'] / 1e6:.1f} | | |")
    for name, run in runs.items():
        cells = [name, f"{run['seconds']:.3f}", "", "", "", "", "right" if run["right"] else "WRONG"]
        if raw and name != NATIVE:
            cells[2:4] = f"{run['seconds'] / raw:.3f}", f"{TARGETS[name]:.3f}" if name in TARGETS else ""
        if name != NATIVE:
            waits = ", ".join(f"{count} {function}" for function, count in run["round_trips"].items())
            cells[4:6] = f"{run['bytes_sent'] / 1e6:.1f}", waits
        print("|", " | ".join(cells), "|")


def parse_options() -> argparse.Namespace:
    parser = one_shot.make_parser(__doc__, mbit=1000)
    add = parser.add_argument
    add("--tensors", type=int, default=128, metavar="N", help="of 8 MiB each")
    add("--driver", type=Path, metavar="PATH", help="the test driver, for the server; there is then no native run")
    add("--subject", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.tensors < 1:
        parser.error("--tensors takes a number from 1 up")
    return options


def main() -> int:
    options = parse_options()
    if options.subject:
        measure_this_process(options)
        return 0
    with tempfile.TemporaryDirectory(prefix="outboard-bench-") as folder_name:
        scratch = Path(folder_name)
        with Testbed(options.build_dir, scratch) as testbed:
            _, runs = one_shot.take_turns(start_subjects(testbed, scratch, options), SETTLE_SECONDS, options.timeout)
        remarks = [line for line in (scratch / "server.log").read_text().splitlines() if " cache" in line]
    print_table(runs, options.mbit)
    print(*remarks, sep="\n", file=sys.stderr)
    one_shot.save(runs, options.json)
    return 0 if all(run["right"] for run in runs.values()) else 1


if __name__ == "__main__":
    one_shot.exit_with(main)
