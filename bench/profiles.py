#!/usr/bin/env python3
"""Profiles ResNet-50 with torch.profiler, natively and through Outboard, and prints a Markdown table.

It fails unless each profile lists native's kernels, with a total within 10% of native's.
docs/internals/profiling.md has the method.
"""

from __future__ import annotations

import argparse
import faulthandler
import importlib.util
import json
import os
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import one_shot
from processes import Process, ProcessFailed, Testbed
from run import number_from, parse_round_trips
from subject import open_replies

HERE = Path(__file__).resolve().parent
STEPS = ("training step", "graph of a forward pass")
TOLERANCE = 0.1
HEADER = (
    "| step | timed with | round trip, ms | kernels | not as native | total, ms | of native | under an operator "
    "| before their call | step, ms |\n|---|---|---:|---:|---:|---:|---:|---:|---:|---:|"
)

Result = dict[str, Any]


def make_steps() -> list[Callable[[], object]]:
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    images = torch.randn(64, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    labels = torch.randint(0, 1000, (64,))

    def train() -> float:
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels.cuda(non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.item())

    for _ in range(2):
        train()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        model(images)
        with torch.cuda.graph(graph):
            model(images)
    graph.replay()
    torch.cuda.synchronize()
    return [train, graph.replay]


def is_programs_kernel(event: Result) -> bool:
    """CUPTI shows some of a graph's copies and memsets as the driver's own kernels, such as `memset32`."""
    return event.get("cat") == "kernel" and not re.fullmatch(r"mem(set|cpy)\d+\w*", event["name"])


def profile_once(step: Callable[[], object], trace: Path) -> Result:
    import torch

    with torch.profiler.profile() as profile:
        started = time.perf_counter()
        step()
        torch.cuda.synchronize()
        elapsed = time.perf_counter() - started
    profile.export_chrome_trace(str(trace))
    events = json.loads(trace.read_text())["traceEvents"]
    kernels = sorted((each for each in events if is_programs_kernel(each)), key=lambda each: each["ts"])
    calls = {each["args"]["correlation"]: each for each in events if each.get("cat") in ("cuda_runtime", "cuda_driver")}
    return {
        "names": [each["name"] for each in kernels],
        "us": [each["dur"] for each in kernels],
        "attributed": sum("External id" in each["args"] for each in kernels),
        "early": sum(each["ts"] < calls.get(each["args"]["correlation"], each)["ts"] for each in kernels),
        "step_ms": elapsed * 1e3,
    }


def be_subject(options: argparse.Namespace) -> None:
    """Gets ready beside the other subjects, and then has the GPU to itself for each line of its input."""
    reply = open_replies()
    faulthandler.enable()
    steps = make_steps()
    reply()
    for line in sys.stdin:
        number, trace = line.rstrip("\n").split(" ", 1)
        runs = [profile_once(steps[int(number)], Path(trace)) for _ in range(options.repeats)]
        alike = [run for run in runs if run["names"] == runs[-1]["names"]]
        lengths = [min(each) for each in zip(*(run["us"] for run in alike), strict=True)]
        reply(**runs[-1] | {"us": lengths, "step_ms": statistics.median(run["step_ms"] for run in runs)})


def start_subject(
    testbed: Testbed, scratch: Path, way: tuple[str, float] | None, options: argparse.Namespace
) -> Process:
    command: list[object] = [sys.executable, __file__, "--subject", "--repeats", options.repeats]
    if way is None:
        return testbed.start("native", command)
    method, rtt_ms = way
    name = f"{method}.{rtt_ms:g}ms"
    with mock.patch.dict(os.environ, OUTBOARD_CUPTI=str(options.cupti) if method == "CUPTI" else "none"):
        port = testbed.slow_port(testbed.start_server(f"{name}.server", scratch / "key", None), rtt_ms, None)
    through = [options.build_dir / "bin" / "outboard", "run", "--server", f"127.0.0.1:{port}"]
    return testbed.start(name, [*through, "--key-file", scratch / "key", "--", *command])


def row(step: str, way: tuple[str, float] | None, native: Result, run: Result) -> tuple[str, bool]:
    wanted, got = Counter[str](native["names"]), Counter[str](run["names"])
    unlike = sum(((wanted - got) + (got - wanted)).values())
    share = sum(run["us"]) / sum(native["us"])
    cells = [step, *((way[0], f"{way[1]:g}") if way else ("native", "")), len(run["names"]), unlike]
    cells += [f"{sum(run['us']) / 1e3:.2f}", f"{share:.3f}", run["attributed"], run["early"], f"{run['step_ms']:.1f}"]
    is_good = unlike == 0 and abs(share - 1) <= TOLERANCE and run["attributed"] >= native["attributed"]
    return f"| {' | '.join(map(str, cells))} |", is_good


def cupti_of_pytorch() -> Path | None:
    packages = importlib.util.find_spec("nvidia")
    folders = (packages and packages.submodule_search_locations) or []
    return max((path for folder in folders for path in Path(folder).glob("*/lib/libcupti.so.*")), default=None)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--build-dir", type=Path, default=HERE.parent / "build", metavar="DIR", help="where Outboard was built")
    add("--rtt-ms", type=parse_round_trips, default="0,20", metavar="MS,...", help="round-trip times to add")
    add("--cupti", type=Path, default=cupti_of_pytorch(), metavar="PATH", help="the libcupti.so for the server")
    add("--repeats", type=number_from(1, int), default=5, metavar="N", help="take each kernel's best of N profiles")
    add("--timeout", type=number_from(0.001), default=300, metavar="S", help="give a run up after this long")
    add("--json", type=Path, metavar="FILE", help="save the time of every kernel here")
    add("--logs", type=Path, metavar="DIR", help="keep the traces here, and the stderr of every process")
    add("--subject", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.cupti is None and not options.subject:
        parser.error("PyTorch's packages have no libcupti.so; name one with --cupti")
    options.build_dir = options.build_dir.resolve()
    return options


def compare(testbed: Testbed, scratch: Path, options: argparse.Namespace) -> bool:
    ways = [None, *((method, rtt_ms) for method in ("CUPTI", "events") for rtt_ms in options.rtt_ms)]
    subjects = [start_subject(testbed, scratch, way, options) for way in ways]
    runs: one_shot.Runs = {step: {} for step in STEPS}
    all_good = True
    print(HEADER, flush=True)
    try:
        for subject in subjects:
            subject.read_reply(time.monotonic() + options.timeout)
        for number, step in enumerate(STEPS):
            for way, subject in zip(ways, subjects, strict=True):
                subject.send(f"{number} {subject.log.with_suffix(f'.{number}.json')}")
                runs[step][subject.log.stem] = run = subject.read_reply(time.monotonic() + options.timeout)
                text, is_good = row(step, way, runs[step]["native"], run)
                print(text, flush=True)
                all_good &= is_good
                one_shot.save(runs, options.json)
    except ProcessFailed as failure:
        print(f"{subject.log.stem} {failure}:\n{subject.stderr_tail()}", file=sys.stderr)
        return False
    for log in subjects[0].log.parent.glob("CUPTI.*.server.log"):
        if "cannot time kernels" in (text := log.read_text()):
            print(text, file=sys.stderr)
            return False
    return all_good


def main() -> int:
    options = parse_options()
    if options.subject:
        be_subject(options)
        return 0
    with tempfile.TemporaryDirectory(prefix="outboard-bench-") as folder:
        logs = (options.logs or Path(folder)).absolute()
        logs.mkdir(parents=True, exist_ok=True)
        with Testbed(options.build_dir, logs) as testbed:
            return 0 if compare(testbed, Path(folder), options) else 1


if __name__ == "__main__":
    one_shot.exit_with(main)
