"""Drives the programs of this folder, and reads from /proc what each process holds."""

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from cli_rig import children, process_name, wait_until
from launchers import clean_environment

IS_FULL = os.environ.get("LOAD") == "full"
full_only = pytest.mark.skipif(not IS_FULL, reason="large or timed: run make test-load")


class Usage(NamedTuple):
    kib: int  # resident, less the pages of files
    descriptors: int
    threads: int
    mappings: int
    seconds: float  # of CPU, ended threads included

    def __sub__(self, other):
        return Usage(*(mine - theirs for mine, theirs in zip(self, other, strict=True)))

    def __str__(self):
        return "{} KiB, {} descriptors, {} threads, {} mappings, {:.2f} s".format(*self)


def usage(pid):
    folder = Path(f"/proc/{pid}")
    status = dict(re.findall(r"^(\w+):\s+(\d+)", (folder / "status").read_text(), re.MULTILINE))
    cpu_clock = ~pid << 3 | 2  # as clock_getcpuclockid makes it
    return Usage(
        int(status["RssAnon"]) + int(status["RssShmem"]),
        len(os.listdir(folder / "fd")),
        int(status["Threads"]),
        (folder / "maps").read_bytes().count(b"\n"),
        time.clock_gettime(cpu_clock),
    )


def workers(remote):
    return [pid for pid in children(remote.server.pid) if process_name(pid) == "outboard-worker"]


def await_idle(remote):
    """Until every worker is reaped, and the next is waiting."""
    wait_until(lambda: [process_name(pid) for pid in children(remote.server.pid)] == ["outboard-spare"], seconds=60)


def monitor(key_file):
    """Of the job that was given this key file."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if process_name(pid) == "outboard-watch":
            with contextlib.suppress(OSError):
                if os.fsencode(key_file) in Path(f"/proc/{pid}/cmdline").read_bytes():
                    return pid
    raise AssertionError("the job has no monitor")


class Subject:
    """A context manager for a program that speaks as load.h says. With `launcher.server`, it runs through Outboard."""

    def __init__(self, launcher, name):
        self.launcher = launcher
        command, environment = [launcher.build_dir / "tests/contract/contract", name], clean_environment()
        if hasattr(launcher, "server"):
            environment["OUTBOARD_SERVER"] = launcher.address
            command = [launcher.outboard, "run", "--key-file", launcher.folder / "key", "--", *command]
        else:
            environment["LD_LIBRARY_PATH"] = str(launcher.test_driver.parent)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=environment, start_new_session=True, **pipes)
        self.pid = self.process.pid

    def __enter__(self):
        self.await_ready()
        return self

    def await_ready(self):
        assert self.process.stdout.readline() == "ready\n", self.launcher.server_log()[-2000:]

    def go_on(self, count=1):
        print(count, file=self.process.stdin, flush=True)
        self.await_ready()

    def __exit__(self, failure, *_):
        if failure:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        output, _ = self.process.communicate()
        assert failure or (self.process.returncode, output) == (0, "ok\n"), self.launcher.server_log()[-2000:]
