#!/usr/bin/env python3
"""Times a workload from its first CUDA call to its first result, with empty caches and again: natively, and remotely.

The processes import their libraries side by side, then run one at a time. docs/internals/benchmarks.md has the method.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

import one_shot
from one_shot import Runs
from processes import Process, Testbed
from subject import load_workloads, open_replies, read_counters

HERE = Path(__file__).resolve().parent
IMPORTS = "torch,torch._dynamo,transformers.models.llama.modeling_llama,transformers.models.auto.modeling_auto"
WARM_UP, NATIVE_FIRST, NATIVE_AGAIN = "warm-up", "native, first time", "native, again"
FIRST, AGAIN = "first time", "again"
SETTLE_SECONDS = 1.5  # For the last worker to leave the GPU, and the next to get ready.


def measure_this_process(options: argparse.Namespace) -> None:
    reply = open_replies()
    for name in filter(None, options.imports.split(",")):
        importlib.import_module(name)
    build, steps = load_workloads(options.workloads_file)[options.workload]
    reply(counters=read_counters())
    if not sys.stdin.readline():
        return
    started = time.perf_counter()
    check = float(build()(steps))
    reply(seconds=time.perf_counter() - started, check=check, counters=read_counters())


def start_subjects(testbed: Testbed, scratch: Path, options: argparse.Namespace) -> dict[str, Process]:
    command = [sys.executable, __file__, options.workload, "--subject"]
    command += ["--imports", options.imports, "--workloads-file", options.workloads_file]
    native = dict(os.environ)
    if options.driver:
        native["LD_LIBRARY_PATH"] = str(options.driver.absolute().parent)
    through = [*one_shot.start_link(testbed, scratch / "keys" / "key", options), "--stats", "--"]
    subjects = {}
    for name in () if options.no_native else (WARM_UP, NATIVE_FIRST, NATIVE_AGAIN):
        compiled = scratch / ("warm-up" if name == WARM_UP else "native")
        subjects[name] = testbed.start(name, command, native | {"CUDA_CACHE_PATH": str(compiled)})
    for name in (FIRST, AGAIN):
        environment = os.environ | {"CUDA_CACHE_PATH": str(scratch / "client")}
        subjects[name] = testbed.start(name, [*through, *command], environment)
    return subjects


def measure(subjects: dict[str, Process], timeout: float) -> Runs:
    ready, runs = one_shot.take_turns(subjects, SETTLE_SECONDS, timeout)
    for name, process in subjects.items():
        if (ready[name]["counters"] or {}).get("round_trips"):
            print(f"{name}: the imports have used CUDA already, and that is not timed", file=sys.stderr)
        if remarks := [line for line in process.stderr_tail().splitlines() if line.startswith("outboard:")]:
            print(f"{name}:", *remarks, sep="\n  ", file=sys.stderr)
    runs.pop(WARM_UP, None)  # It only brought the libraries into the page cache.
    return runs


def print_tables(runs: Runs) -> None:
    print(
        "| run | seconds | over native, first | over native, again | round trips | seconds waited | MB sent | result |"
    )
    print("|---|---:|---:|---:|---:|---:|---:|---|")
    for name, run in runs.items():
        natives = (runs.get(native) for native in (NATIVE_FIRST, NATIVE_AGAIN))
        over = [f"{run['seconds'] - native['seconds']:+.2f}" if native else "" for native in natives]
        counts = run["counters"]
        cells = ["", "", ""]
        if counts:
            cells = [
                counts["round_trips"],
                f"{counts['wait_nanoseconds'] / 1e9:.2f}",
                f"{counts['bytes_sent'] / 1e6:.1f}",
            ]
        print(f"| {name}", f"{run['seconds']:.2f}", *over, *cells, f"{run['check']} |", sep=" | ")
    first, again = (runs[name]["counters"]["round_trips_by_function"] for name in (FIRST, AGAIN))
    print(f"\n| round trips of | {FIRST} | {AGAIN} |\n|---|---:|---:|")
    for function in sorted(first.keys() | again.keys(), key=lambda name: (-again.get(name, 0), -first.get(name, 0))):
        print(f"| {function} | {first.get(function, 0)} | {again.get(function, 0)} |")


def parse_options() -> argparse.Namespace:
    parser = one_shot.make_parser(__doc__, mbit=0)
    add = parser.add_argument
    add("workload", nargs="?", default="llm-decode", help="a name from the workloads file")
    add("--imports", default=IMPORTS, metavar="MODULE,...", help="import these before the clock starts")
    add("--logs", type=Path, metavar="DIR", help="keep the stderr of every process here")
    add("--workloads-file", type=Path, default=HERE / "workloads.py", metavar="FILE", help="defines WORKLOADS")
    add("--driver", type=Path, metavar="PATH", help="a libcuda.so.1 for the server and the native runs")
    add("--no-native", action="store_true", help="leave the native runs out, as the test driver needs")
    add("--subject", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.workload not in load_workloads(options.workloads_file):
        parser.error(f"no workload is called {options.workload!r}")
    return options


def main() -> int:
    options = parse_options()
    if options.subject:
        measure_this_process(options)
        return 0
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="outboard-bench-") as folder_name:
        scratch = Path(folder_name)
        (scratch / "keys").mkdir()
        with Testbed(options.build_dir, options.logs or scratch) as testbed:
            runs = measure(start_subjects(testbed, scratch, options), options.timeout)
    print_tables(runs)
    one_shot.save(runs, options.json)
    return 0


if __name__ == "__main__":
    one_shot.exit_with(main)
