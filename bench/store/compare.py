"""Times the store beside gRPC, Redis and torch.distributed.rpc, in one run.
docs/internals/benchmarks.md has the method."""

import argparse
import contextlib
import itertools
import json
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from processes import STOP_AT_ONCE, Process, ProcessFailed, Testbed

PATIENCE_SECONDS = 300
SMALL, MIB, ROWS = 4096, 1 << 20, 4096
ROW_BYTES = 128
OURS, OURS_LOCAL, GRPC, REDIS, TORCH, TORCH_LOCAL = NAMES = (
    "outboard",
    "outboard-unix",
    "grpc",
    "redis",
    "torch-rpc",
    "torch-rpc-shm",
)
Case = tuple[str, int]


@dataclass
class Contender:
    name: str
    server: Process
    client: Process
    seconds: dict[Case, list[float]] = field(default_factory=dict)

    def tell(self, *request: object) -> None:
        self.client.send(json.dumps(request))

    def hear(self) -> Any:
        try:
            return self.client.read_reply(time.monotonic() + PATIENCE_SECONDS)["result"]
        except ProcessFailed as failure:
            raise ProcessFailed(
                f"{self.name} {failure}:\n{self.client.stderr_tail()}\n{self.server.stderr_tail()}"
            ) from None

    def ask(self, *request: object) -> Any:
        self.tell(*request)
        return self.hear()

    def median(self, case: Case) -> float:
        return statistics.median(self.seconds[case])

    def resident_bytes(self) -> int:
        """Of all the server's processes."""
        children: dict[int, list[int]] = {}
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                parent = int(stat.read_text().rpartition(")")[2].split()[1])
                children.setdefault(parent, []).append(int(stat.parent.name))
        family = [self.server.pid]
        for pid in family:
            family.extend(children.get(pid, ()))
        return sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in family) * os.sysconf("SC_PAGESIZE")

    def memory_over(self, stored: int) -> float:
        resident = self.resident_bytes()
        if resident < stored:
            raise ProcessFailed(
                f"{self.name} stores {stored:,} bytes, but the processes found have only {resident:,} resident; "
                "one was missed, or the machine is swapping"
            )
        return resident / stored


def start(name: str, testbed: Testbed, scratch: Path, options: argparse.Namespace) -> Contender:
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OUTBOARD_")}
    search = (Path(__file__).parents[1], options.build_dir / "lib/python", *sys.path)
    environment |= {"PYTHONPATH": ":".join(map(str, search)), "OUTBOARD_KEY_FILE": str(scratch / "key")}
    environment |= {"OUTBOARD_SETTINGS": os.devnull, "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}

    def serve(*command: object) -> Process:
        return testbed.start(f"{name}-server", command, environment)

    if name in (OURS, OURS_LOCAL):
        address = "127.0.0.1:0" if name == OURS else f"unix://{scratch}/socket"
        where = ("--listen", address, "--port-file", scratch / name)
        server = serve(options.build_dir / "bin/outboard", "serve", *where, *STOP_AT_ONCE)
        port = server.await_port_file(scratch / name)
        address = f"127.0.0.1:{port}" if name == OURS else address
    elif name == GRPC:
        server = serve(sys.executable, "-m", "store.with_grpc")
        address = server.read_line(time.monotonic() + PATIENCE_SECONDS)
    elif name == REDIS:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = str(free.getsockname()[1])
        flags = ["--bind", "127.0.0.1", "--port", address, "--save", "", "--dir", scratch, "--loglevel", "warning"]
        server = serve(options.redis_server, *flags)
    else:
        address = f"{'tcp' if name == TORCH else 'any'}:{scratch / name}"
        server = serve(sys.executable, "-m", "store.with_torch", address)
    command = [sys.executable, "-m", "store.client", name.partition("-")[0], address, options.round_seconds]
    return Contender(name, server, testbed.start(f"{name}-client", command, environment))


def take_turns(contenders: Sequence[Contender], cases: Sequence[Case], rounds: int) -> None:
    """The first round only warms up."""
    for number in range(rounds + 1):
        for contender in contenders:
            for case in cases:
                seconds = contender.ask(*case)
                if number > 0:
                    contender.seconds.setdefault(case, []).append(seconds)


def label(case: Case) -> str:
    kind, size = case
    if kind in ("rows", "batch"):
        return f"{size:,} " + ("rows" if kind == "rows" else "tensors of 4 KiB, put and got")
    return f"{kind} {size // 1024} KiB" if size < MIB else f"{kind} {size / MIB:.0f} MiB"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def comparison(contenders: Sequence[Contender], cases: Sequence[Case], rounds: int, live: int) -> Iterator[str]:
    yield "| | " + " | ".join(each.name for each in contenders) + " |"
    yield "|---|" + "---:|" * len(contenders)
    ours = contenders[0]
    for case in cases:
        take_turns(contenders, [case], rounds)
        others = (
            f"{duration(each.median(case))} ({each.median(case) / ours.median(case):.2f})" for each in contenders[1:]
        )
        yield "| " + " | ".join([label(case), duration(ours.median(case)), *others]) + " |"
    yield "| server's memory ÷ data | " + " | ".join(f"{each.memory_over(live):.2f}" for each in contenders) + " |"
    yield f"\nIn brackets: the time as a multiple of {ours.name}'s."
    for each in contenders:
        for case in cases if ours.name == OURS and each.name in (GRPC, REDIS, TORCH) else ():
            ratio, target = each.median(case) / ours.median(case), 3 if each.name == GRPC and case[1] >= MIB else 1
            if ratio < target:
                yield f"MISSED: {each.name} takes {ratio:.2f} times as long for {label(case)}; the target is {target}"


def growth(ours: Contender, large: int, live: int) -> Iterator[str]:
    ours.ask("pin_and_replace", large)
    yield f"\nWith an old version pinned, the server's memory ÷ data is {ours.memory_over(live + large):.2f}.\n"
    ours.ask("unpin")
    yield from ("| | time | at ten times the size | ratio |", "|---|---:|---:|---:|")
    for kind, size in ("put", large // 4), ("get", large // 4), ("rows", ROWS), ("batch", 1000):
        take_turns([ours], [(kind, size), (kind, size * 10)], rounds=2)
        one, ten = ours.median((kind, size)), ours.median((kind, size * 10))
        yield f"| {label((kind, size))} | {duration(one)} | {duration(ten)} | {ten / one:.1f} |"


def huge_pages() -> str:
    with contextlib.suppress(OSError):
        return Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text().partition("[")[2].partition("]")[0]
    return "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--build-dir", type=lambda text: Path(text).resolve(), default=Path(__file__).parents[2] / "build"
    )
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--redis-server", default="redis-server", help="the program")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--round-seconds", type=float, default=0.1, help="for how long each call is repeated")
    parser.add_argument("--large-mib", type=int, default=256)
    parser.add_argument("--table-rows", type=int, default=10_000_000)
    options = parser.parse_args()
    large = options.large_mib * MIB
    cases = [("put", SMALL), ("get", SMALL), ("put", large), ("get", large), ("rows", ROWS)]
    live = SMALL + large + options.table_rows * ROW_BYTES
    print(f"{len(os.sched_getaffinity(0))} cores; huge pages: {huge_pages()}", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Testbed(options.build_dir, Path(folder)) as testbed:
        contenders = [start(name, testbed, Path(folder), options) for name in options.only]
        for each in contenders:
            each.tell("load_table", options.table_rows)
        for each in list(contenders):
            try:
                each.hear()
            except ProcessFailed as failure:
                print(f"LEFT OUT: {failure}", flush=True)
                contenders.remove(each)
        if not contenders:
            sys.exit("no contender started")
        print(
            f"A table of {options.table_rows:,} rows of {ROW_BYTES} bytes; set up in {time.monotonic() - began:.0f} s\n"
        )
        lines = comparison(contenders, cases, options.rounds, live)
        if contenders[0].name in (OURS, OURS_LOCAL):
            lines = itertools.chain(lines, growth(contenders[0], large, live))
        for line in lines:
            print(line, flush=True)
    sys.exit(len(contenders) != len(options.only))


if __name__ == "__main__":
    try:
        main()
    except ProcessFailed as failure:
        sys.exit(str(failure))
