"""Random programs give the same results directly and through Outboard.
docs/internals/testing.md describes the variables."""

import contextlib
import os
import random
import re
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from launchers import ThroughOutboard, clean_environment

PROGRAMS = int(os.environ.get("PROGRAMS", "256"))
FIRST_SEED = int(os.environ.get("FIRST_SEED", "1"))
STRIDE = int(os.environ.get("STRIDE", "1"))
SECONDS = int(os.environ.get("TIME_LIMIT", "120"))
PATIENCE_SECONDS = SECONDS + 45  # a program that hangs reports it after 30
CYCLE, PAGED_SEEDS = 192, 300  # the generator mirrors host memory for seeds from 64 to 191, modulo the cycle
ROUTINE = re.compile(r" *\d+ t\d |outboard: the connection to \S+ (dropped|is back)")


@dataclass(frozen=True)
class Route:
    name: str
    servers: int = 1
    is_cut: bool = False
    is_slow: bool = False  # so that the content cache and compression are used
    is_relaxed: bool = False
    is_paged: bool = False  # all host memory that can be, with pages that soon leave again


ROUTES = [
    Route("plain"),
    Route("cut", is_cut=True),
    Route("slow-cut", is_cut=True, is_slow=True),
    Route("two-servers", servers=2),
    Route("relaxed-cut", is_cut=True, is_relaxed=True),
    Route("paged-cut", is_cut=True, is_paged=True),
]


class Run:
    """One process of `differ`, with its output in files."""

    def __init__(self, command, environment, stem: Path):
        self.stem = stem
        with open(f"{stem}.out", "w") as out, open(f"{stem}.err", "w") as err:
            self.process = subprocess.Popen(
                command, env=clean_environment() | environment, stdout=out, stderr=err, start_new_session=True
            )

    def is_running(self):
        return self.process.poll() is None

    def stop(self):
        if self.is_running():
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def lines(self):
        return Path(f"{self.stem}.out").read_text().splitlines()

    def complaint(self):
        wrong = [line.split()[0] for line in self.lines() if line.endswith("WRONG")]
        said = Path(f"{self.stem}.err").read_text(errors="replace").splitlines()
        said = [line for line in said if "WRONG" in line or not ROUTINE.match(line)]
        summary = f"--- {self.stem}.err: status {self.process.returncode}, {len(wrong)} wrong: {' '.join(wrong[:12])}"
        return "\n".join([summary, *said[:8], *said[8:][-4:], ""])


class Share:
    """Some of the seeds, run both ways. What it starts ends with `stack`."""

    def __init__(self, stack, direct, route, folder, arguments):
        self.route, self.folder, self.relay, self.cuts = route, folder, None, 0
        build = direct.build_dir
        pace = {"OUTBOARD_TEST_LINK_RATE": "20000000"} if route.is_slow else {}
        self.servers = []
        for number in range(route.servers):
            home = folder / f"server{number}"
            home.mkdir(parents=True)
            settings = pace | {"OUTBOARD_CACHE_DIR": str(home / "cache"), "CUDA_VISIBLE_DEVICES": "0"}
            self.servers.append(stack.enter_context(ThroughOutboard(build, direct.on_gpu, home, settings)))
        addresses = ",".join(server.address for server in self.servers)
        if route.is_cut:
            command = [build / "bin/slow_link", "0", addresses.split(":")[1], "0"]
            self.relay = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(self.relay.kill)
            addresses = f"127.0.0.1:{int(self.relay.stdout.readline())}"
        program = [build / "tests/differential/differ", *arguments]
        keys = ",".join(str(server.folder / "key") for server in self.servers)
        options = ["--server", addresses, "--key-file", keys, "--report", folder / "report.json"]
        options += ["--relaxed"] if route.is_relaxed else []
        paging = {"OUTBOARD_TEST_HASTY_PAGING": "1"} if route.is_paged else {}
        hooks = pace | paging | ({"OUTBOARD_TEST_RUNWAY": "1"} if route.is_cut else {})
        self.remote = Run([build / "bin/outboard", "run", *options, "--", *program], hooks, folder / "remote")
        stack.callback(self.remote.stop)
        driver = {} if direct.on_gpu else {"LD_LIBRARY_PATH": str(direct.test_driver.parent)}
        self.direct = Run(program, driver | {"CUDA_VISIBLE_DEVICES": "0"}, folder / "direct")
        stack.callback(self.direct.stop)
        self.last_cut = 0

    def is_running(self):
        return self.remote.is_running() or self.direct.is_running()

    def cut_after(self, programs):
        """Paced by the programs and not by the clock, so that a loaded machine still gets on."""
        if self.relay and self.remote.is_running() and (done := len(self.remote.lines())) >= self.last_cut + programs:
            self.relay.send_signal(signal.SIGUSR1)
            self.cuts += 1
            self.last_cut = done

    def complaints(self):
        failed = [run for run in (self.direct, self.remote) if run.process.returncode != 0]
        logs = [
            "".join(server.server_log().splitlines(keepends=True)[5:][-3:])
            for server in self.servers
            if self.remote in failed
        ]
        return "".join([*(run.complaint() for run in failed), *logs])


@pytest.mark.whole_gpu
@pytest.mark.usefixtures("plain_build")
@pytest.mark.timeout(PATIENCE_SECONDS + 60)
def test_random_programs_agree(direct, tmp_path):
    routes = ROUTES * (2 if len(os.sched_getaffinity(0)) >= 16 else 1)
    each, started, pauses = -(-PROGRAMS // len(routes)), time.monotonic(), random.Random(FIRST_SEED)
    with contextlib.ExitStack() as stack:
        shares = []
        for number, route in enumerate(routes):
            first = number * each + (PAGED_SEEDS - number * each % CYCLE if route.is_paged else 0)
            seeds = ["--stride", STRIDE, "--seconds", SECONDS, first * STRIDE + FIRST_SEED, each]
            shares.append(Share(stack, direct, route, tmp_path / f"{number}-{route.name}", list(map(str, seeds))))
        while any(share.is_running() for share in shares) and time.monotonic() - started < PATIENCE_SECONDS:
            time.sleep(pauses.uniform(0.01, 0.1))
            for share in shares:
                share.cut_after(max(2, min(each // 50, 25)))

    agreed = 0
    for share in shares:
        directly, remotely = share.direct.lines(), share.remote.lines()
        agreed += sum(one == other for one, other in zip(directly, remotely, strict=False))
        print(f"{share.folder.name}: {len(directly)} directly, {len(remotely)} through Outboard, {share.cuts} cuts")
    print(f"{agreed} programs agreed, in {time.monotonic() - started:.1f} s")
    if complaints := "".join(share.complaints() for share in shares):
        pytest.fail(complaints, pytrace=False)
    assert agreed >= PROGRAMS, "the digests differ, or the time ran out"


def test_one_thread_may_build_a_graph_while_another_waits_for_the_context(direct):
    differ = direct.build_dir / "tests/differential/differ"
    assert len(set(direct.check(differ, "--stride", "0", "7693", "150").splitlines())) == 1
