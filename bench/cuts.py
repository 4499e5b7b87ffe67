"""Cuts the slow links again and again, and times how soon each client is back."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from processes import Process

BACK = b" is back; "  # In the line that a client prints when its calls go on.
LOOK_SECONDS = 0.005


class Cutter:
    """A context manager that cuts on a thread of its own."""

    def __init__(self, relays: Sequence[Process], interval: float) -> None:
        self._relays, self._interval = relays, interval
        self._watched: dict[Path, list[float]] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_cutting)

    def watch(self, log: Path, resumed_after_ms: list[float]) -> None:
        self._watched[log] = resumed_after_ms

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _keep_cutting(self) -> None:
        returns = dict.fromkeys(self._watched, 0)
        down_since: dict[Path, float] = {}
        next_cut = time.monotonic() + self._interval
        while not self._stop.wait(LOOK_SECONDS):
            now = time.monotonic()
            for log, times in self._watched.items():
                count = log.read_bytes().count(BACK)
                if count > returns[log] and log in down_since:
                    times.append((now - down_since.pop(log)) * 1e3)
                returns[log] = count
            if now >= next_cut:
                for log in self._watched:
                    # A client that is still down is timed from its first cut; one with no session yet, from this one.
                    if log.read_bytes().count(b" dropped (") <= returns[log]:
                        down_since[log] = now
                for relay in self._relays:
                    relay.send_signal(signal.SIGUSR1)
                next_cut = now + self._interval
