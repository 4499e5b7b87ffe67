#!/usr/bin/env python3
"""Times a workload from its first CUDA call to its first result, with empty caches and again: natively, and remotely.

The processes import their libraries side by side, then run one at a time. docs/benchmarks.md has the method.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from processes import Process, ProcessFailed, Testbed
from subject import REPLY_TAG, load_workloads, read_counters

HERE = Path(__file__).resolve().parent
IMPORTS = "torch,torch._dynamo,transformers.models.llama.modeling_llama,transformers.models.auto.modeling_auto"
WARM_UP, NATIVE_FIRST, NATIVE_AGAIN = "warm-up", "native, first time", "native, again"
FIRST, AGAIN = "first time", "again"
SETTLE_SECONDS = 1.5  # For the last worker to leave the GPU, and the next to get ready.


def measure_this_process(options: argparse.Namespace) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def reply(**fields: Any) -> None:
        print(f"\n{REPLY_TAG}{json.dumps(fields)}", file=replies, flush=True)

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
    port = testbed.start_server("server", scratch / "keys" / "key", options.driver)
    port = testbed.slow_port(port, options.rtt_ms, options.mbit)
    through = [options.build_dir / "bin" / "outboard", "run", "--server", f"127.0.0.1:{port}"]
    through += ["--key-file", scratch / "keys" / "key", "--stats", "--"]
    subjects = {}
    for name in () if options.no_native else (WARM_UP, NATIVE_FIRST, NATIVE_AGAIN):
        compiled = scratch / ("warm-up" if name == WARM_UP else "native")
        subjects[name] = testbed.start(name, command, native | {"CUDA_CACHE_PATH": str(compiled)})
    for name in (FIRST, AGAIN):
        environment = os.environ | {"CUDA_CACHE_PATH": str(scratch / "client")}
        subjects[name] = testbed.start(name, [*through, *command], environment)
    return subjects


def measure(subjects: dict[str, Process], timeout: float) -> dict[str, dict[str, Any]]:
    runs: dict[str, dict[str, Any]] = {}
    try:
        for name, process in subjects.items():
            if (process.read_reply(time.monotonic() + timeout)["counters"] or {}).get("round_trips"):
                print(f"{name}: the imports have used CUDA already, and that is not timed", file=sys.stderr)
        for name, process in subjects.items():
            time.sleep(SETTLE_SECONDS)
            process.send("go")
            runs[name] = process.read_reply(time.monotonic() + timeout)
            process.await_exit(time.monotonic() + timeout)
            if remarks := [line for line in process.stderr_tail().splitlines() if line.startswith("outboard:")]:
                print(f"{name}:", *remarks, sep="\n  ", file=sys.stderr)
    except ProcessFailed as failure:
        raise ProcessFailed(f"the run '{name}' {failure}:\n{process.stderr_tail()}") from None
    runs.pop(WARM_UP, None)  # It only brought the libraries into the page cache.
    return runs


def print_tables(runs: dict[str, dict[str, Any]]) -> None:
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("workload", nargs="?", default="llm-decode", help="a name from the workloads file")
    add("--build-dir", type=Path, default=HERE.parent / "build", metavar="DIR", help="where Outboard was built")
    add("--rtt-ms", type=float, default=10, metavar="MS", help="the round-trip time to add")
    add("--mbit", type=float, metavar="N", help="cap the link at N Mbit/s")
    add("--imports", default=IMPORTS, metavar="MODULE,...", help="import these before the clock starts")
    add("--json", type=Path, metavar="FILE", help="save every figure here")
    add("--logs", type=Path, metavar="DIR", help="keep the stderr of every process here")
    add("--timeout", type=float, default=120, metavar="S", help="give a process up after this long")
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
    for folder in (options.logs, options.json and options.json.parent):
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="outboard-bench-") as folder_name:
        scratch = Path(folder_name)
        (scratch / "keys").mkdir()
        with Testbed(options.build_dir, options.logs or scratch) as testbed:
            runs = measure(start_subjects(testbed, scratch, options), options.timeout)
    print_tables(runs)
    if options.json:
        options.json.write_text(json.dumps({"command": sys.argv, "runs": runs}, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ProcessFailed, OSError) as error:
        sys.exit(f"bench: {error}")
