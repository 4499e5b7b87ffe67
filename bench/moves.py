#!/usr/bin/env python3
"""Moves running workloads back and forth between two servers on loopback, and prints a Markdown table.

It fails unless every move succeeds and each workload ends with native's check. docs/internals/benchmarks.md has the
method.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import select
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import one_shot
from processes import Process, ProcessFailed, Testbed
from results import judge_check
from run import number_from
from subject import Workloads, load_workloads, open_replies
from workloads import Step, seeded_torch

HERE = Path(__file__).resolve().parent
HEADER = "| workload | steps | each move, s | each pause, s | check |\n|---|---:|---:|---:|---|"
PAUSE = re.compile(r"calls waited for ([\d.]+) s")
REST_SECONDS = 0.05  # Between two steps while it moves, so that the natives have few steps to repeat.
NATIVES = 3

Result = dict[str, Any]


def large_session() -> Step:
    """16 GiB of random words, of which each step changes 1 GiB."""
    torch = seeded_torch()
    gibibytes = [torch.randint(0, 1 << 30, (1 << 28,), dtype=torch.int32, device="cuda") for _ in range(16)]

    def step(n: int) -> float:
        for _ in range(n):
            gibibytes[0].add_(1)
        # Such a sum wraps around, and needs no wider copy of its input.
        return float(sum(int(each.sum(dtype=torch.int32)) for each in gibibytes))

    return step


def find_workloads(path: Path) -> Workloads:
    return load_workloads(path) | {"large-session": (large_session, 1)}


def be_subject(options: argparse.Namespace) -> None:
    """Makes so many steps, or with 0 goes on until its input has a line. The last step then follows that line."""
    reply = open_replies()
    step = find_workloads(options.workloads_file)[options.workloads[0]][0]()
    step(1)
    reply()
    steps = 2  # The first and the last.
    while steps < options.subject if options.subject else not select.select([sys.stdin], [], [], REST_SECONDS)[0]:
        step(1)
        steps += 1
    reply(steps=steps, check=float(step(1)))


class Trial:
    """One workload, with two servers of its own."""

    def __init__(self, testbed: Testbed, name: str, folder: Path, options: argparse.Namespace) -> None:
        self._testbed, self._name, self._options = testbed, name, options
        self._key = folder / f"{name}.key"
        self._outboard = options.build_dir / "bin" / "outboard"
        self._servers_started = 0
        self.latest: Process | None = None

    def _start_server(self, port: int = 0) -> int:
        self._servers_started += 1
        name = f"{self._name}.server-{self._servers_started}"
        return self._testbed.start_server(name, self._key, self._options.driver, port)

    def _command(self, verb: str, port: int, *arguments: object) -> list[str]:
        words = (self._outboard, verb, "--server", f"127.0.0.1:{port}", "--key-file", self._key, *arguments)
        return [str(word) for word in words]

    def _ask(self, verb: str, port: int, argument: object) -> str:
        command = self._command(verb, port, argument)
        done = subprocess.run(command, capture_output=True, text=True, timeout=self._options.timeout, check=False)
        if done.returncode != 0:
            raise ProcessFailed(done.stderr.strip())
        return done.stdout

    def _subject(self, steps: int) -> list[object]:
        return [
            sys.executable,
            __file__,
            self._name,
            "--workloads-file",
            self._options.workloads_file,
            "--subject",
            steps,
        ]

    def _report(self, progress: str) -> None:
        """A trial takes minutes, so one that is cut short should have said how far it got."""
        print(f"{self._name}: {progress}", file=sys.stderr, flush=True)

    def _read(self, process: Process) -> Result:
        self.latest = process
        return process.read_reply(time.monotonic() + self._options.timeout)

    def run_moved(self) -> Result:
        here, there = self._start_server(), self._start_server()
        command = [*self._command("run", here, "--standby", f"127.0.0.1:{there}", "--"), *self._subject(0)]
        subject = self._testbed.start(f"{self._name}.moved", command)
        self._read(subject)
        move_s = []
        for _ in range(self._options.moves):
            sessions = json.loads(self._ask("status", here, "--json"))["sessions"]
            started = time.monotonic()
            for session in sessions:
                self._ask("move", here, session["session"])
            move_s.append(time.monotonic() - started)
            self._report(f"move {len(move_s)} took {move_s[-1]:.1f} s")
            self._testbed.servers[here].stop()
            here, there = there, self._start_server(here)
        subject.send("stop")
        result = self._read(subject)
        subject.await_exit(time.monotonic() + self._options.timeout)
        pause_s = [float(each) for each in PAUSE.findall(subject.log.read_text(errors="replace"))]
        if len(pause_s) < self._options.moves:
            raise ProcessFailed(f"reported {len(pause_s)} of its moves")
        self._report(f"ended with the check {result['check']!r} after {result['steps']} steps, which natives repeat")
        return result | {"move_s": move_s, "pause_s": pause_s}

    def run_natives(self, steps: int) -> list[float]:
        driver = self._options.driver
        environment = os.environ | ({"LD_LIBRARY_PATH": str(driver.parent)} if driver else {})
        names = [f"{self._name}.native-{number}" for number in range(NATIVES)]
        natives = [self._testbed.start(name, self._subject(steps), environment) for name in names]
        for native in natives:
            self._read(native)
        return [self._read(native)["check"] for native in natives]


def measure(name: str, folder: Path, options: argparse.Namespace) -> Result:
    with Testbed(options.build_dir, options.logs or folder) as testbed:
        trial = Trial(testbed, name, folder, options)
        try:
            result = trial.run_moved()
            natives = trial.run_natives(result["steps"])
        except (ProcessFailed, subprocess.TimeoutExpired) as failure:
            print(f"{name}: {failure}\n{trial.latest.stderr_tail() if trial.latest else ''}", file=sys.stderr)
            return {"verdict": "failed"}
    return result | {"native_checks": natives, "verdict": judge_check(result["check"], natives)}


def row(name: str, result: Result) -> str:
    times = [", ".join(f"{each:.2f}" for each in result.get(key, [])) for key in ("move_s", "pause_s")]
    return f"| {name} | {result.get('steps', '')} | {' | '.join(times)} | {result['verdict']} |"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add, count = parser.add_argument, number_from(1, int)
    add("workloads", nargs="+", metavar="WORKLOAD", help="names from the workloads file, or large-session")
    add("--build-dir", type=Path, default=HERE.parent / "build", metavar="DIR", help="where Outboard was built")
    add("--moves", type=count, default=3, metavar="N", help="how often each workload is moved")
    add("--jobs", type=count, default=1, metavar="N", help="workloads that run at once")
    add("--timeout", type=number_from(0.001), default=300, metavar="S", help="give a move or a run up after this long")
    add("--json", type=Path, metavar="FILE", help="save every figure here, after each workload")
    add("--logs", type=Path, metavar="DIR", help="keep the stderr of every process here")
    add("--workloads-file", type=Path, default=HERE / "workloads.py", metavar="FILE", help="defines WORKLOADS")
    add("--driver", type=Path, metavar="PATH", help="a libcuda.so.1 for the servers and the native runs")
    add("--subject", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    known = find_workloads(options.workloads_file)
    options.workloads = list(dict.fromkeys(options.workloads))
    for name in options.workloads:
        if name not in known:
            parser.error(f"no workload is called {name!r}; choose from {', '.join(known)}")
    options.build_dir = options.build_dir.resolve()
    options.driver = options.driver and options.driver.absolute()
    return options


def main() -> int:
    options = parse_options()
    if options.subject is not None:
        be_subject(options)
        return 0
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    runs: one_shot.Runs = {}
    print(HEADER, flush=True)
    with tempfile.TemporaryDirectory(prefix="outboard-bench-") as folder, ThreadPoolExecutor(options.jobs) as pool:
        names = {pool.submit(measure, name, Path(folder), options): name for name in options.workloads}
        for done in as_completed(names):
            runs[names[done]] = done.result()
            print(row(names[done], done.result()), flush=True)
            one_shot.save(runs, options.json)
    return 0 if all(run["verdict"] in ("equal", "within spread") for run in runs.values()) else 1


if __name__ == "__main__":
    one_shot.exit_with(main)
