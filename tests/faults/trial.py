"""One scenario, on a fresh server, with one fault."""

import re
import signal
import time
from dataclasses import dataclass

from board import Board, Mode, Site
from stage import Stage, Violation, require, require_clear_end

SHORTAGE_SECONDS = 0.3


@dataclass(frozen=True)
class Fault:
    mode: Mode
    site: Site
    hit: int


NO_FAULT = Fault(Mode.CENSUS, Site("", "", ()), 0)


class Trial:
    def __init__(self, symbols, build_dir, folder, scenario, fault, usual_descriptors=None):
        self.symbols, self.scenario, self.fault, self.usual_descriptors = symbols, scenario, fault, usual_descriptors
        self.stage = Stage(build_dir, folder)
        self.board = Board.create(folder / "board", symbols.own_code)
        self.board.key_file = bytes(self.stage.home / ".config/outboard/key")
        self.struck_at, self.clients = None, []
        self.is_playing = False
        self.has_failed = False  # as far as a client or the server's owner can tell
        self.stage.while_waiting = self.mend
        self.stage.environment |= {
            "OUTBOARD_TEST_FAULT_BOARD": str(folder / "board"),
            "LD_PRELOAD": str(build_dir / "tests/faults/libfault_injector.so"),
            # Behind the injector, LeakSanitizer cannot tell the loader's allocations from ours.
            "ASAN_OPTIONS": self.stage.environment["ASAN_OPTIONS"] + ":verify_asan_link_order=0:detect_leaks=0",
        }

    def mend(self):
        """A shortage passes, and a server that was killed is started again. Behind a relay, clients wait for that."""
        if self.board.struck:
            self.struck_at = self.struck_at or time.monotonic()
            if time.monotonic() > self.struck_at + SHORTAGE_SECONDS:
                self.board.mode = Mode.IDLE
        if self.is_playing and self.is_server_killed() and self.stage.server.poll() is not None:
            self.restart_server()

    def is_server_killed(self):
        return self.fault.mode == Mode.KILL and self.board.struck == self.stage.server.pid

    def restart_server(self):
        self.is_playing = False
        self.require_clear_end(self.stage.finish(self.stage.server))
        require(self.stage.serve(*self.server_options), "the server starts again")

    def store_died(self):
        return self.board.struck and self.fault.mode == Mode.KILL and self.fault.site.role in ("store", "serve")

    def judge(self, ended):
        self.clients.append(ended)
        self.require_clear_end(ended)

    def require_clear_end(self, ended):
        self.has_failed |= ended.status != 0 or bool(ended.numbers("failed"))
        require(self.board.struck or not self.has_failed, "nothing fails without a fault")
        if not (self.fault.mode == Mode.KILL and ended.status == -signal.SIGKILL):
            require_clear_end(ended)

    def require_no_descriptor_leak(self):
        if self.usual_descriptors is not None:
            is_usual = lambda: self.stage.server_descriptors() <= self.usual_descriptors  # noqa: E731
            self.stage.wait(is_usual, "the server closes its descriptors", interval=0.05)

    def play(self):
        stage = self.stage
        self.server_options = self.scenario.prepare(stage)
        self.board.arm(self.fault.mode, self.fault.site, self.fault.hit)
        has_started = stage.serve(*self.server_options)
        if has_started:
            self.is_playing = True
            self.scenario.play(self)
        self.board.mode = Mode.IDLE
        if not has_started or self.is_server_killed():
            self.restart_server()
        require(stage.server.poll() is None, "the server stays up")
        self.scenario.recover(self)
        self.require_no_descriptor_leak()
        if self.fault.mode == Mode.CENSUS:
            self.usual_descriptors = stage.server_descriptors()
        stage.stop_server()
        stage.require_no_sanitizer_report()
        logs = stage.transcript()
        require(self.fault.mode == Mode.KILL or not re.search(r"worker \d+ died", logs), "no worker dies")
        require(not self.board.worker_read_key or "Without Landlock" in logs, "no worker can read the key")

    def run(self):
        """Returns what was violated, or None."""
        violation = None
        with self.stage:
            try:
                self.play()
            except Violation as error:
                violation = str(error)
        if self.board.crash_signal:
            where = self.symbols.name(self.board.crash.read())
            return f"nothing crashes ({signal.Signals(self.board.crash_signal).name} in {where})"
        return violation
