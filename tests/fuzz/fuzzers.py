"""Runs the fuzzers side by side, one on each core, and prints a row of figures for each. `make fuzz` starts here."""

import argparse
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
NAMES = re.findall(r"^fuzzer\((\w+)", (HERE / "CMakeLists.txt").read_text(), re.MULTILINE)


@dataclass(frozen=True)
class Outcome:
    passed: bool
    log: str
    wall_seconds: float
    cpu_seconds: float

    def last(self, label: str) -> int:
        return int(["0", *re.findall(rf"{label}: +(\d+)", self.log)][-1])

    @property
    def executions(self) -> int:
        return self.last("stat::number_of_executed_units")

    @property
    def edges(self) -> int:
        return self.last("cov")


def execute(program: Path, build: Path, folder: Path, *arguments: str) -> Outcome:
    """Runs a fuzzer in `folder`, which gets its log and the input of any finding."""
    started = time.monotonic()
    environment = {"PATH": os.environ["PATH"]}
    command = [str(program.resolve()), f"--build={build.resolve()}", *arguments]
    with (folder / "log").open("w") as log:
        child = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    text = (folder / "log").read_text(errors="replace")
    return Outcome(child.returncode == 0, text, time.monotonic() - started, usage.ru_utime + usage.ru_stime)


def write_seeds(program: Path, build: Path, folder: Path) -> Outcome:
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    return execute(program, build, folder, "--write-seeds=corpus")


def fuzz(program: Path, build: Path, folder: Path, *flags: str) -> Outcome:
    return execute(program, build, folder, "-print_final_stats=1", *flags, "corpus")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of the fuzzers; each keeps its corpus below it")
    parser.add_argument("build", type=Path, help="an ordinary build, for the server and the test driver")
    parser.add_argument("seconds", type=int, help="for each fuzzer")
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(NAMES)}; all by default")
    options = parser.parse_args()
    if options.seconds < 1 or not set(options.names) <= set(NAMES):
        parser.error(f"give at least one second, and names among {', '.join(NAMES)}")

    def run(name: str) -> bool:
        places = options.programs / f"fuzz_{name}", options.build, options.programs / name
        outcome = write_seeds(*places)
        if outcome.passed:
            outcome = fuzz(*places, f"-max_total_time={options.seconds}")
        figures = f"{outcome.wall_seconds:.0f} | {outcome.cpu_seconds:.0f} | {outcome.executions:,} | {outcome.edges:,}"
        print(f"| `{name}` | {figures} |", *([] if outcome.passed else [f"FAILED: see {places[2]}/log"]), flush=True)
        return outcome.passed

    print("| fuzzer | wall, s | CPU, s | executions | edges |", flush=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sys.exit(not all(list(pool.map(run, options.names or NAMES))))


if __name__ == "__main__":
    main()
