"""The processes of a benchmark: the server, the slow links, and the workloads that are measured."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from subject import REPLY_TAG

START_SECONDS = 20
STOP_SECONDS = 2
TAIL_LINES = 40
STOP_AT_ONCE = ("--drain-timeout", "0")  # For `outboard serve`, which else lets its sessions run on after SIGTERM.


class ProcessFailed(Exception):
    """A process crashed, hung or could not start."""


class TimedOut(ProcessFailed):
    def __init__(self) -> None:
        super().__init__("timed out")


class Process:
    """A child in a process group of its own, with its stderr in a file."""

    def __init__(self, command: Sequence[object], log: Path, environment: Mapping[str, str] | None = None) -> None:
        self.log = log
        self._unread = b""
        try:
            with log.open("wb") as stderr:
                self._child = subprocess.Popen(
                    [str(word) for word in command],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    bufsize=0,
                    env=environment,
                    start_new_session=True,
                )
        except OSError as error:
            raise ProcessFailed(f"cannot start {command[0]}: {error.strerror}") from error
        assert self._child.stdin and self._child.stdout
        self._input, self._output = self._child.stdin, self._child.stdout
        self.pid = self._child.pid

    def send(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # The next read reports the death.
            self._input.write(f"{line}\n".encode())

    def send_signal(self, number: int) -> None:
        self._child.send_signal(number)

    def _ending(self) -> str | None:
        status = self._child.poll()
        if status is None:
            return None
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def read_line(self, deadline: float) -> str:
        while b"\n" not in self._unread:
            # A grandchild may hold the pipe open after a crash, so the end of the pipe is not enough to go by.
            ending = self._ending()
            readable = select.select([self._output], [], [], 0.1)[0]
            if readable and (data := self._output.read(1 << 16)):
                self._unread += data
            elif ending:
                raise ProcessFailed(ending)
            elif time.monotonic() > deadline:
                raise TimedOut
            elif readable:
                time.sleep(0.01)
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode(errors="replace")

    def read_reply(self, deadline: float) -> dict[str, Any]:
        while not (line := self.read_line(deadline)).startswith(REPLY_TAG):
            pass
        reply: dict[str, Any] = json.loads(line.removeprefix(REPLY_TAG))
        return reply

    def await_port_file(self, path: Path) -> int:
        deadline = time.monotonic() + START_SECONDS
        while not (path.exists() and path.read_text().strip()):
            ending = self._ending()
            if ending or time.monotonic() > deadline:
                raise ProcessFailed(f"the server {ending or 'did not start listening'}:\n{self.stderr_tail()}")
            time.sleep(0.01)
        return int(path.read_text())

    def await_exit(self, deadline: float) -> None:
        try:
            status = self._child.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            raise TimedOut from None
        if status != 0:
            raise ProcessFailed(self._ending())

    def stderr_tail(self) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-TAIL_LINES:])

    def stop(self) -> None:
        """Ends the process and all that it started."""
        if self._output.closed:
            return
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(STOP_SECONDS)
        self._input.close()
        self._output.close()


class Testbed(contextlib.ExitStack):
    """Starts processes, and stops them all on leaving."""

    def __init__(self, build_dir: Path, logs: Path) -> None:
        super().__init__()
        self._programs = build_dir / "bin"
        self._logs = logs
        self.servers: dict[int, Process] = {}  # By port.
        self.relays: list[Process] = []
        self._steered: list[Process] = []

    def start(self, name: str, command: Sequence[object], environment: Mapping[str, str] | None = None) -> Process:
        process = Process(command, self._logs / f"{name}.log", environment)
        self.callback(process.stop)
        return process

    def start_server(self, name: str, key_file: Path, driver: Path | None, port: int = 0) -> int:
        """Returns the port of a new server on loopback."""
        port_file = key_file.with_name(f"{name}.port")
        command = [self._programs / "outboard", "serve", "--listen", f"127.0.0.1:{port}"]
        command += ["--port-file", port_file, "--key-file", key_file, *(["--driver", driver] if driver else [])]
        command += ["--cache-dir", key_file.with_name(f"{name}.cache")]  # So that it starts knowing nothing.
        command += STOP_AT_ONCE
        server = self.start(name, command)
        port = server.await_port_file(port_file)
        self.servers[port] = server
        return port

    def slow_port(self, port: int, rtt_ms: float, mbit: float | None) -> int:
        """Returns a port that reaches `port` over such a link: `port` itself when there is nothing to slow."""
        if not rtt_ms and not mbit:
            return port
        return self._start_relay(port, rtt_ms * 1000, mbit)

    def steered_port(self, port: int, mbit: float | None) -> int:
        """The same for a link that adds no time until `set_round_trip` says so."""
        relay_port = self._start_relay(port, "-", mbit)
        self._steered.append(self.relays[-1])
        return relay_port

    def set_round_trip(self, rtt_ms: float) -> None:
        for relay in self._steered:
            relay.send(str(rtt_ms * 1000))
            relay.read_line(time.monotonic() + START_SECONDS)

    def _start_relay(self, port: int, round_trip: object, mbit: float | None) -> int:
        command = [self._programs / "slow_link", 0, port, round_trip, *([mbit] if mbit else [])]
        relay = self.start(f"slow_link-{port}-{len(self.relays)}", command)
        try:
            relay_port = int(relay.read_line(time.monotonic() + START_SECONDS))
        except ProcessFailed as failure:
            raise ProcessFailed(f"slow_link {failure}:\n{relay.stderr_tail()}") from None
        self.relays.append(relay)
        return relay_port
