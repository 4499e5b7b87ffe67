#!/usr/bin/env python3
"""Runs everyday jobs natively and through Outboard, each with empty caches, and prints a Markdown table.

docs/internals/benchmarks.md has the method.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import dataclasses
import faulthandler
import math
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import one_shot
from processes import ProcessFailed, Testbed
from run import number_from, parse_round_trips
from subject import open_replies

HERE = Path(__file__).resolve().parent
COMPILER_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR")
CHECK_TOLERANCE = 1e-3  # Autotuners may pick other kernels, which round differently.
HEADER = (
    "| job | round trip, ms | native, ms | Outboard, ms | round trips | reads | MB sent | MB received | check |\n"
    "|---|---:|---:|---:|---:|---:|---:|---:|---|"
)

Result = dict[str, Any]


def load_jobs(path: Path) -> dict[str, Any]:
    jobs: dict[str, Any] = runpy.run_path(str(path))["JOBS"]
    return jobs


def measure_this_process(options: argparse.Namespace) -> None:
    reply = open_replies()
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(options.timeout - 2, 1))
    reply(**dataclasses.asdict(load_jobs(options.jobs_file)[options.names[0]]()))


def measure(job: str, rtt_ms: float | None, options: argparse.Namespace) -> Result:
    """One run, with a server of its own. With no `rtt_ms` it is native."""
    name = f"{job}.native" if rtt_ms is None else f"{job}.{rtt_ms:g}ms"
    with tempfile.TemporaryDirectory(prefix="outboard-bench-") as folder:
        scratch = Path(folder)
        environment = os.environ | {cache: str(scratch / cache) for cache in COMPILER_CACHES}
        environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.03"  # Several runs share the GPU.
        command: list[object] = [sys.executable, __file__, job, "--subject", "--jobs-file", options.jobs_file]
        command += ["--timeout", options.timeout]
        with Testbed(options.build_dir, options.logs or scratch) as testbed:
            if rtt_ms is not None:
                port = testbed.start_server(f"{name}.server", scratch / "key", options.driver)
                port = testbed.slow_port(port, rtt_ms, options.mbit if rtt_ms == max(options.rtt_ms) > 0 else None)
                through = [options.build_dir / "bin" / "outboard", "run", "--server", f"127.0.0.1:{port}", "--stats"]
                through += ["--relaxed"] if options.relaxed else []
                command = [*through, "--key-file", scratch / "key", "--", *command]
            elif options.driver:
                environment["LD_LIBRARY_PATH"] = str(options.driver.absolute().parent)
            process = testbed.start(name, command, environment)
            try:
                result = process.read_reply(time.monotonic() + options.timeout)
                process.await_exit(time.monotonic() + options.timeout)
            except ProcessFailed as failure:
                print(f"{name} {failure}:\n{process.stderr_tail()}", file=sys.stderr, flush=True)
                return {"error": str(failure)}
    return result


def verdict(native: Result, remote: Result) -> str:
    if error := remote.get("error") or native.get("error"):
        return f"{'it' if 'error' in remote else 'native'} {error}"
    if native["check"] == remote["check"]:
        return "equal"
    return "close" if math.isclose(native["check"], remote["check"], rel_tol=CHECK_TOLERANCE) else "differs"


def row(job: str, rtt_ms: float, native: Result, remote: Result) -> str:
    cells = [f"{run['ms']:.{1 if run['ms'] >= 10 else 3}f}" if "ms" in run else "" for run in (native, remote)]
    counts = remote.get("counts") or {}
    for counter, unit in (("round_trips", 1), ("reads", 1), ("bytes_sent", 1e6), ("bytes_received", 1e6)):
        cells.append(f"{round(counts[counter] / unit, 2):g}" if counter in counts else "")
    return " | ".join([f"| {job}", f"{rtt_ms:g}", *cells, f"{verdict(native, remote)} |"])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("names", nargs="+", metavar="JOB", help="names from the jobs file, or 'all'")
    add("--build-dir", type=Path, default=HERE.parent / "build", metavar="DIR", help="where Outboard was built")
    add("--rtt-ms", type=parse_round_trips, default="0,1,20", metavar="MS,...", help="round-trip times to add")
    add("--mbit", type=number_from(0), default=200, metavar="N", help="cap the longest link at N Mbit/s; 0: no cap")
    add("--relaxed", action="store_true", help="pass --relaxed to `outboard run`")
    add("--jobs", type=number_from(1, int), default=1, metavar="N", help="runs at once")
    add("--timeout", type=number_from(0.001), default=300, metavar="S", help="give a run up after this long")
    add("--json", type=Path, metavar="FILE", help="save every figure here, after each job")
    add("--logs", type=Path, metavar="DIR", help="keep the stderr of every process here, with its --stats")
    add("--jobs-file", type=Path, default=HERE / "everyday_jobs.py", metavar="FILE", help="defines JOBS")
    add("--driver", type=Path, metavar="PATH", help="a libcuda.so.1 for the server and the native runs")
    add("--subject", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    try:
        known = list(load_jobs(options.jobs_file))
    except (OSError, KeyError, SyntaxError) as error:
        parser.error(f"cannot read JOBS from {options.jobs_file}: {error}")
    options.names = known if options.names == ["all"] else list(dict.fromkeys(options.names))
    for name in options.names:
        if name not in known:
            parser.error(f"no job is called {name!r}; choose from {', '.join(known)}")
    options.build_dir = options.build_dir.resolve()
    return options


def main() -> int:
    options = parse_options()
    if options.subject:
        measure_this_process(options)
        return 0
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    print(HEADER, flush=True)
    runs: one_shot.Runs = {}
    verdicts = set()
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        routes = [None, *options.rtt_ms]
        pending = {job: [pool.submit(measure, job, rtt_ms, options) for rtt_ms in routes] for job in options.names}
        for job, futures in pending.items():
            native, *remotes = (future.result() for future in futures)
            runs[job] = {"native": native}
            for rtt_ms, remote in zip(options.rtt_ms, remotes, strict=True):
                runs[job][f"{rtt_ms:g}"] = remote
                verdicts.add(verdict(native, remote))
                print(row(job, rtt_ms, native, remote), flush=True)
            one_shot.save(runs, options.json)
    return 0 if verdicts <= {"equal", "close"} else 1


if __name__ == "__main__":
    one_shot.exit_with(main)
