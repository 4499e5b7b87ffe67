#!/usr/bin/env python3
"""Runs workloads natively and through Outboard, and prints a Markdown table that compares them.

Each run is a process of its own. The processes of --jobs workloads set up at once; when all are idle, they take
turns at timed rounds, and the median counts. docs/internals/benchmarks.md explains the columns.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import dataclasses
import json
import math
import os
import re
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import results
from cuts import Cutter
from processes import Process, ProcessFailed, Testbed, TimedOut
from results import NATIVE, OUTBOARD, Run
from subject import load_workloads

HERE = Path(__file__).resolve().parent
PEER_PORT = re.compile(r"\{port:(\d+)\}")
STACK_DUMP_SECONDS = 2  # A hung subject prints its stacks at the timeout; this is its time to do so.


@dataclasses.dataclass
class Route:
    """A way to reach the GPU, and the round-trip times at which its one process is timed."""

    through: str
    rtts_ms: list[float]
    prefix: list[str] = dataclasses.field(default_factory=list)
    environment: dict[str, str] | None = None
    timed: bool = True


class Subject:
    """One workload on one route. A failure is recorded and reported, and turns the later steps into nothing."""

    def __init__(self, testbed: Testbed, workload: str, route: Route, number: int, options: argparse.Namespace) -> None:
        self.runs = {rtt_ms: Run(route.through, rtt_ms) for rtt_ms in route.rtts_ms}
        self.through = route.through
        self._unfinished = list(self.runs.values())
        self._name = f"{workload}.{route.through}-" + (
            f"{number}" if route.through == NATIVE else f"{route.rtts_ms[0]:g}ms"
        )
        self._options = options
        self._steps = options.steps[workload]
        self._timed = route.timed
        self._counts: dict[str, Any] | None = None
        self._process: Process | None = None
        command = [sys.executable, HERE / "subject.py", options.workloads_file, workload]
        command += [options.setup_timeout, options.round_timeout]
        with self._during("start"):
            self._process = testbed.start(self._name, [*route.prefix, *command], route.environment)

    def watch_cuts(self, cutter: Cutter) -> None:
        if self._process and self.through == OUTBOARD:
            cutter.watch(self._process.log, self._unfinished[0].resumed_after_ms)

    def _stop(self) -> str | None:
        process, self._process = self._process, None
        if not process:
            return None
        process.stop()
        return process.stderr_tail()

    @contextlib.contextmanager
    def _during(self, phase: str) -> Iterator[None]:
        try:
            yield
        except ProcessFailed as failure:
            stderr = self._stop()
            for run in self._unfinished:
                run.error, run.stderr = f"{phase}: {failure}", stderr
            print(f"{self._name} failed in {phase}: {failure}\n{stderr or ''}", file=sys.stderr, flush=True)

    @staticmethod
    def _deadline(seconds: float) -> float:
        return time.monotonic() + seconds + STACK_DUMP_SECONDS

    def set_up(self) -> None:
        if not self._process:
            return
        with self._during("set-up"):
            reply = self._process.read_reply(self._deadline(self._options.setup_timeout))
            self._counts = reply["counters"]
            for run in self.runs.values():
                run.check, run.setup_s, run.setup_counts = reply["check"], reply["setup_s"], self._counts
            if self.through == OUTBOARD and not self._counts:
                raise ProcessFailed("the workload did not load Outboard's libcuda.so.1")
            if self.through == NATIVE and self._counts:
                raise ProcessFailed("it is not native; run the benchmark outside `outboard run`")
        if not self._timed:
            self.finish()

    def _wants_round(self, run: Run, is_due: bool) -> bool:
        """A slow run has said all that it will after its share of the time."""
        spent_seconds = sum(run.rounds_ms) * self._steps / 1e3
        return spent_seconds < self._options.patience / 2 and (is_due or len(run.rounds_ms) < self._options.rounds)

    def time_round(self, rtt_ms: float, is_due: bool) -> bool:
        """Runs a round unless there are enough. Native has its turns at the first round-trip time."""
        run = self.runs.get(0 if self.through == NATIVE else rtt_ms)
        if not self._process or not run or not self._wants_round(run, is_due):
            return False
        self._unfinished = [each for each in self.runs.values() if each.rtt_ms >= run.rtt_ms]
        is_peer = self.through not in (NATIVE, OUTBOARD)
        patience = self._options.patience
        deadline = time.monotonic() + patience if is_peer else self._deadline(self._options.round_timeout)
        with self._during("a timed round"):
            self._process.send("round")
            try:
                reply = self._process.read_reply(deadline)
            except TimedOut:
                if not is_peer:
                    raise
                self._stop()
                for each in self._unfinished:  # A longer link would be no faster.
                    each.over_ms = patience * 1e3 / self._steps
                return False
            run.add_round(reply["step_ms"], self._steps, self._counts, reply["counters"])
            self._counts = reply["counters"]
        return True

    def finish(self) -> None:
        if not self._process:
            return
        with self._during("exit"):
            self._process.send("finish")
            deadline = self._deadline(self._options.round_timeout)
            files = self._process.read_reply(deadline)["driver_files"]
            for run in self.runs.values():
                run.driver_files = files
            ours = self._options.build_dir / "lib" / "outboard"
            foreign = [path for path in files if Path(path).parent != ours.resolve()]
            if self.through == OUTBOARD and foreign:
                raise ProcessFailed(f"the client used a local driver: {', '.join(foreign)}")
            self._process.await_exit(deadline)
        self._process = None


def make_routes(testbed: Testbed, port: int, key_file: Path, options: argparse.Namespace) -> list[Route]:
    """Each tool gets one process for plain loopback, and one for all the times that need a relay."""
    environment = dict(os.environ)
    if options.driver:
        folders = [str(options.driver.parent), environment.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    routes = [Route(NATIVE, [0], environment=environment, timed=number == 0) for number in range(options.natives)]
    relayed = [rtt_ms for rtt_ms in options.rtt_ms if rtt_ms or options.mbit or options.cut_every]
    for rtts_ms in filter(None, ([rtt_ms for rtt_ms in options.rtt_ms if rtt_ms not in relayed], relayed)):

        def reach(target: int, is_relayed: bool = rtts_ms is relayed) -> int:
            return testbed.steered_port(target, options.mbit) if is_relayed else target

        prefix = [str(options.build_dir / "bin" / "outboard"), "run", "--server", f"127.0.0.1:{reach(port)}"]
        prefix += ["--relaxed"] if options.relaxed else []
        routes.append(Route(OUTBOARD, rtts_ms, [*prefix, "--key-file", str(key_file), "--"]))
        for name, words in options.peer:
            prefix = [PEER_PORT.sub(lambda match: str(reach(int(match[1]))), word) for word in words]
            routes.append(Route(name, rtts_ms, prefix))
    return routes


def take_turns(subjects: list[Subject], rtt_ms: float, seconds: float) -> None:
    until = time.monotonic() + seconds
    while True:
        is_due = time.monotonic() < until
        if not sum(subject.time_round(rtt_ms, is_due) for subject in subjects):
            return


def measure(workloads: list[str], scratch: Path, options: argparse.Namespace) -> Generator[dict[str, Any], None, None]:
    """Yields the summary of each workload of one batch. A batch has its own server, so a crash spoils no other."""
    pool = concurrent.futures.ThreadPoolExecutor(max_workers=1024)
    with pool, Testbed(options.build_dir, options.logs or scratch) as testbed:
        key_file = scratch / "key"
        port = testbed.start_server(f"server-{workloads[0]}", key_file, options.driver)
        routes = make_routes(testbed, port, key_file, options)
        batch = {
            workload: [Subject(testbed, workload, route, number, options) for number, route in enumerate(routes, 1)]
            for workload in workloads
        }
        everyone = [subject for subjects in batch.values() for subject in subjects]
        if options.cut_every:
            cutter = Cutter(testbed.relays, options.cut_every)
            for subject in everyone:
                subject.watch_cuts(cutter)
            testbed.enter_context(cutter)
        list(pool.map(Subject.set_up, everyone))
        for workload, subjects in batch.items():
            for rtt_ms in options.rtt_ms:
                testbed.set_round_trip(rtt_ms)
                take_turns(subjects, rtt_ms, options.seconds if rtt_ms == options.rtt_ms[0] else 0)
            testbed.set_round_trip(0)
            list(pool.map(Subject.finish, subjects))
            runs = [run for subject in subjects for run in subject.runs.values()]
            yield results.summarize(workload, sorted(runs, key=lambda run: run.rtt_ms))


def number_from(least: float, kind: Callable[[str], float] = float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= kind(text) < math.inf:
                return kind(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a{' whole' if kind is int else ''} number from {least} up")

    return parse


def parse_round_trips(text: str) -> list[float]:
    return sorted({number_from(0)(part) for part in text.split(",")})


def parse_peer(text: str) -> tuple[str, list[str]]:
    name, _, prefix = text.partition("=")
    if not re.fullmatch(r"[\w.-]+", name) or name in (NATIVE, OUTBOARD) or not prefix.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PREFIX with a name of its own")
    return name, shlex.split(prefix)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add, count, positive = parser.add_argument, number_from(1, int), number_from(0.001)
    add("workloads", nargs="+", metavar="WORKLOAD", help="names from the workloads file, or 'all'")
    add("--build-dir", type=Path, default=HERE.parent / "build", metavar="DIR", help="where Outboard was built")
    add("--rtt-ms", type=parse_round_trips, default="0", metavar="MS,...", help="round-trip times to add")
    add("--mbit", type=positive, metavar="N", help="cap the link at N Mbit/s")
    add("--relaxed", action="store_true", help="pass --relaxed to `outboard run`")
    add("--cut-every", type=positive, metavar="SECONDS", help="cut every connection this often")
    add(
        "--peer",
        type=parse_peer,
        action="append",
        default=[],
        metavar="NAME=PREFIX",
        help="also run under this command prefix; {port:N} in it becomes a port that reaches the peer's "
        "server on loopback port N over the slowed link",
    )
    add("--json", type=Path, metavar="FILE", help="save every figure here, after each workload")
    add("--logs", type=Path, metavar="DIR", help="keep the stderr of every process here")
    add("--jobs", type=count, default=1, metavar="N", help="workloads that set up at once")
    add("--rounds", type=count, default=5, metavar="N", help="least timed rounds a process")
    add("--seconds", type=number_from(0), default=2, metavar="S", help="least time that a workload's rounds go on")
    add(
        "--patience",
        type=positive,
        default=30,
        metavar="S",
        help="a peer's round may take this long; no run starts a round after half of it",
    )
    add("--natives", type=number_from(2, int), default=2, metavar="N", help="native runs that give the check's spread")
    add("--setup-timeout", type=positive, default=180, metavar="S", help="give a process up after this long")
    add("--round-timeout", type=positive, default=60, metavar="S", help="the same, for one round and for exit")
    add("--workloads-file", type=Path, default=HERE / "workloads.py", metavar="FILE", help="defines WORKLOADS")
    add("--driver", type=Path, metavar="PATH", help="a libcuda.so.1 for the server and the native runs")
    options = parser.parse_args()

    try:
        options.steps = {name: steps for name, (_, steps) in load_workloads(options.workloads_file).items()}
    except (OSError, KeyError, SyntaxError) as error:
        parser.error(f"cannot read WORKLOADS from {options.workloads_file}: {error}")
    options.workloads = list(options.steps if options.workloads == ["all"] else dict.fromkeys(options.workloads))
    for name in options.workloads:
        if name not in options.steps:
            parser.error(f"no workload is called {name!r}; choose from {', '.join(options.steps)}")
    if not (options.build_dir / "bin" / "outboard").is_file():
        parser.error(f"{options.build_dir} has no bin/outboard; run make, or give --build-dir")
    for name, words in options.peer:
        if (options.mbit or options.cut_every or any(options.rtt_ms)) and not any(
            PEER_PORT.search(word) for word in words
        ):
            parser.error(f"peer {name} would bypass the slowed link; write its server's port as {{port:N}}")
    options.build_dir = options.build_dir.resolve()
    options.driver = options.driver and options.driver.absolute()
    return options


def save(summaries: list[dict[str, Any]], options: argparse.Namespace) -> None:
    if options.json:
        draft = options.json.with_name(options.json.name + ".part")
        record = {"command": sys.argv, "mbit": options.mbit, "jobs": options.jobs, "workloads": summaries}
        draft.write_text(json.dumps(record, indent=1) + "\n")
        draft.replace(options.json)


def main() -> int:
    options = parse_options()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinds, so the children are stopped.
    for folder in (options.logs, options.json and options.json.parent):
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    summaries: list[dict[str, Any]] = []
    print(results.HEADER, flush=True)
    with tempfile.TemporaryDirectory(prefix="outboard-bench-") as scratch:
        for first in range(0, len(options.workloads), options.jobs):
            with contextlib.closing(
                measure(options.workloads[first : first + options.jobs], Path(scratch), options)
            ) as batch:
                for summary in batch:
                    summaries.append(summary)
                    print(*results.table_rows(summary), sep="\n", flush=True)
                    save(summaries, options)
    if options.cut_every:
        print("", *(line for summary in summaries for line in results.cut_lines(summary)), sep="\n")
    return 0 if all(map(results.succeeded, summaries)) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ProcessFailed, OSError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
