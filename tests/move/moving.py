"""Servers between which a test moves sessions."""

import json
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from launchers import PATIENCE_SECONDS, SANITIZER_REPORT, clean_environment, reserve_port


def eventually(find: Callable[[], Any], what: str) -> Any:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := find()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return found


class Server:
    """It has a key of its own, and keeps its address while it is stopped."""

    def __init__(self, build_dir: Path, on_gpu: bool, folder: Path, is_local: bool = False):
        folder.mkdir(parents=True)
        self.outboard, self.folder, self.key = build_dir / "bin/outboard", folder, folder / "key"
        self.key.touch(0o600)
        self.key.write_text(folder.name.encode().hex().ljust(64, "0")[:64])
        self.driver = [] if on_gpu else ["--driver", build_dir / "test-driver/packing/libcuda.so.1"]
        self.reservation = reserve_port()
        port = self.reservation.getsockname()[1]
        self.address = f"unix://{folder}/socket" if is_local else f"127.0.0.1:{port}"
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, *options: str, env: dict[str, str] | None = None) -> "Server":
        port_file = self.folder / "port"
        port_file.unlink(missing_ok=True)
        command = [self.outboard, "serve", "--listen", self.address, "--port-file", port_file, "--key-file", self.key]
        command += ["--cache-dir", self.folder / "cache", *self.driver, *options]
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(command, env=clean_environment() | (env or {}), stdout=log, stderr=log)
        eventually(port_file.exists, "the server listens")
        return self

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        if self.process is not None:
            self.process.send_signal(how)
            self.process.wait(PATIENCE_SECONDS)
        self.process = None

    def close(self) -> None:
        self.stop()
        self.reservation.close()
        if SANITIZER_REPORT.search(self.log()):
            pytest.fail(self.log(), pytrace=False)

    def log(self) -> str:
        log = self.folder / "log"
        return log.read_text(errors="replace") if log.exists() else ""

    def command(self, verb: str, *arguments: object) -> list[str]:
        return [
            str(part) for part in (self.outboard, verb, "--server", self.address, "--key-file", self.key, *arguments)
        ]

    def ask(self, verb: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = self.command(verb, *arguments)
        return subprocess.run(
            command, env=clean_environment(), capture_output=True, text=True, timeout=PATIENCE_SECONDS
        )

    def sessions(self) -> list[dict[str, Any]]:
        sessions: list[dict[str, Any]] = json.loads(self.ask("status", "--json").stdout)["sessions"]
        return sessions

    def session(self) -> dict[str, Any]:
        """Its only one, once any that is ending has gone."""
        found: list[dict[str, Any]] = eventually(lambda: len(now := self.sessions()) == 1 and now, "it has one session")
        return found[0]

    def start_move(self) -> subprocess.Popen[str]:
        command = self.command("move", self.session()["session"])
        return subprocess.Popen(command, env=clean_environment(), stderr=subprocess.PIPE, text=True)

    def move(self) -> subprocess.CompletedProcess[str]:
        return self.ask("move", self.session()["session"])

    def await_empty(self) -> None:
        eventually(lambda: not self.sessions(), "no session is left")


def standby_options(standby: Server, address: str | None = None) -> list[str]:
    return ["--standby", address or standby.address, "--standby-key-file", str(standby.key)]
