"""The measured process: sets one workload up, then runs a timed round each time that run.py asks.

Requests are lines on stdin. Replies are tagged JSON lines on stdout, so that a wrapper's own output is told apart;
whatever the workload prints goes to stderr.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import itertools
import json
import os
import re
import runpy
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

REPLY_TAG = "outboard-bench: "
COUNTERS = (
    "calls",
    "round_trips",
    "bytes_sent",
    "bytes_received",
    "wait_nanoseconds",
    "synchronizations",
    "upload_synchronizations",
)
DRIVER_FILE = re.compile(r"^/dev/nvidia|/libcuda\.so[^/]*$|/libnvidia-[^/]*$")

Workloads = dict[str, tuple[Callable[[], Callable[[int], float]], int]]


def load_workloads(path: Path) -> Workloads:
    workloads: Workloads = runpy.run_path(str(path))["WORKLOADS"]
    return workloads


def read_counters() -> dict[str, Any] | None:
    """Outboard's totals so far, or None when its driver library is not the one in this process."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        read_totals, read_function = driver.outboard_read_counters, driver.outboard_read_function
    except (OSError, AttributeError):
        return None
    totals = (ctypes.c_uint64 * len(COUNTERS))()
    read_totals(totals)
    by_function = {}
    name, round_trips = ctypes.c_char_p(), ctypes.c_uint64()
    for index in itertools.count():
        if not read_function(index, ctypes.byref(name), ctypes.byref(round_trips)):
            break
        if name.value and round_trips.value:
            by_function[name.value.decode()] = round_trips.value
    counts = dict(zip(COUNTERS, totals, strict=True))
    if hasattr(driver, "outboard_count_reads"):  # The peer may be another release of Outboard.
        counts["reads"] = driver.outboard_count_reads()
    return {**counts, "round_trips_by_function": by_function}


def driver_files() -> list[str]:
    """The driver libraries and device files that this process has mapped or open."""
    mappings = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    paths = {mapping.split(maxsplit=5)[-1] for mapping in mappings}
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            paths.add(os.readlink(descriptor))
    return sorted(path for path in paths if DRIVER_FILE.search(path))


@contextlib.contextmanager
def stacks_after(seconds: float) -> Iterator[None]:
    """Shows where a hang is, just before run.py gives up on it."""
    faulthandler.dump_traceback_later(seconds)
    yield
    faulthandler.cancel_dump_traceback_later()


def open_replies() -> Callable[..., None]:
    """Keeps stdout for the replies. All else that is printed goes to stderr from now on."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def reply(**fields: Any) -> None:
        print(f"\n{REPLY_TAG}{json.dumps(fields)}", file=replies, flush=True)

    return reply


def main() -> None:
    path, name, setup_timeout, round_timeout = sys.argv[1:]
    reply = open_replies()
    faulthandler.enable()

    with stacks_after(float(setup_timeout)):
        build, steps = load_workloads(Path(path))[name]
        started = time.perf_counter()
        step = build()
        check = float(step(steps))
        setup_s = time.perf_counter() - started
        step(steps)  # Allocators and caches settle in the second round.
    reply(check=check, setup_s=setup_s, counters=read_counters())

    while sys.stdin.readline() == "round\n":
        with stacks_after(float(round_timeout)):
            started = time.perf_counter()
            step(steps)
            elapsed = time.perf_counter() - started
        reply(step_ms=elapsed / steps * 1e3, counters=read_counters())
    reply(driver_files=driver_files())


if __name__ == "__main__":
    main()
