"""What the benchmarks share that time something once in each of a few processes."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from processes import Process, ProcessFailed, Testbed

Runs = dict[str, dict[str, Any]]


def make_parser(description: str | None, mbit: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add(
        "--build-dir", type=Path, default=Path(__file__).resolve().parents[1] / "build", metavar="DIR", help="the build"
    )
    add("--rtt-ms", type=float, default=10, metavar="MS", help="the round-trip time to add")
    add("--mbit", type=float, default=mbit, metavar="N", help="cap the link at N Mbit/s; 0: no cap")
    add("--json", type=Path, metavar="FILE", help="save every figure here")
    add("--timeout", type=float, default=120, metavar="S", help="give a process up after this long")
    return parser


def start_link(testbed: Testbed, key_file: Path, options: argparse.Namespace) -> list[object]:
    """Starts a server behind the slowed link. Returns `outboard run` with the options that reach it."""
    port = testbed.slow_port(testbed.start_server("server", key_file, options.driver), options.rtt_ms, options.mbit)
    return [options.build_dir / "bin" / "outboard", "run", "--server", f"127.0.0.1:{port}", "--key-file", key_file]


def take_turns(subjects: dict[str, Process], settle_seconds: float, timeout: float) -> tuple[Runs, Runs]:
    """Once all are ready, lets each run to its end alone. Returns what they said when ready, and when done."""
    ready, done = {}, {}
    try:
        for name, process in subjects.items():
            ready[name] = process.read_reply(time.monotonic() + timeout)
        for name, process in subjects.items():
            time.sleep(settle_seconds)
            process.send("go")
            done[name] = process.read_reply(time.monotonic() + timeout)
            process.await_exit(time.monotonic() + timeout)
    except ProcessFailed as failure:
        raise ProcessFailed(f"the run '{name}' {failure}:\n{process.stderr_tail()}") from None
    return ready, done


def save(runs: Runs, path: Path | None) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"command": sys.argv, "runs": runs}, indent=1) + "\n")


def exit_with(main: Callable[[], int]) -> None:
    try:
        sys.exit(main())
    except (ProcessFailed, OSError) as error:
        sys.exit(f"bench: {error}")
