"""Outboard on real TCP, between two network namespaces: uploads beside a bare socket, loss, and a change of address.

Needs root, and what `lossy-link` needs. It uses the test driver, and no GPU. See docs/internals/link.md.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import START_SECONDS, STOP_AT_ONCE, Process, ProcessFailed, Testbed
from real_tcp_ends import SERVER

HERE = Path(__file__).resolve().parent
CLIENT = "10.77.0.1"
PATIENCE_SECONDS = 300
SMALL_UPLOAD, LARGE_UPLOAD = 512 << 10, 4 << 20


class Link(Testbed):
    """The two namespaces, with `outboard serve` and a bare server in one."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        super().__init__(options.build_dir, folder)
        self._options, self._folder, self._name = options, folder, f"real-tcp-{os.getpid()}"
        self.lanes = options.lanes
        self.library = options.build_dir / "lib" / "liboutboard.so.1"
        # A route's congestion control stands in for the system's. No socket can change a locked one.
        self.route_options = ["congctl", *(["lock"] if options.without_bbr else []), "cubic"]

    def open(self) -> None:
        self.callback(self.control, "down")
        self.control("up", self._options.rtt_ms / 2, self._options.mbit)
        for end, peers in (("c", SERVER), ("s", "10.77.0.0/25")):
            subprocess.run(
                [*self._within(end), "ip", "route", "add", peers, "dev", "eth0", *self.route_options], check=True
            )
            # Or each connection would start from what the last one had learnt.
            subprocess.run([*self._within(end), "sysctl", "-q", "net.ipv4.tcp_no_metrics_save=1"], check=True)
        key, port_file = self._folder / "key", self._folder / "port"
        serve = [self._programs / "outboard", "serve", "--listen", f"{SERVER}:0", "--port-file", port_file]
        serve += ["--key-file", key, "--cache-dir", self._folder / "cache", *STOP_AT_ONCE]
        serve += ["--driver", self._options.build_dir / "test-driver" / "libcuda.so.1"]
        port = self.start("serve", [*self._within("s"), *serve]).await_port_file(port_file)
        self._run = [self._programs / "outboard", "run", "--server", f"{SERVER}:{port}", "--key-file", key]
        self._run += ["--lanes", self.lanes, "--"]
        self.start_server_end("serve_bare")

    def control(self, verb: str, *values: object) -> None:
        subprocess.run([HERE / "lossy-link", verb, self._name, *map(str, values)], check=True)

    def _within(self, end: str) -> list[str]:
        return ["ip", "netns", "exec", f"{self._name}-{end}"]

    def start_server_end(self, *arguments: object) -> Process:
        process = self.start(
            str(arguments[0]), [*self._within("s"), sys.executable, HERE / "real_tcp_ends.py", *arguments]
        )
        process.read_line(time.monotonic() + START_SECONDS)
        return process

    def start_client_end(self, *arguments: object) -> Process:
        command = [*self._within("c"), *self._run, sys.executable, HERE / "real_tcp_ends.py", *arguments]
        return self.start(str(arguments[0]), command)


def times_of(process: Process) -> list[float]:
    try:
        return list(process.read_reply(time.monotonic() + PATIENCE_SECONDS)["times"])
    except ProcessFailed as failure:
        raise ProcessFailed(f"{process.log.stem} {failure}:\n{process.stderr_tail()}") from None
    finally:
        process.stop()


def compare_uploads(link: Link, title: str, size: int, count: int, pause: float = 0, lead: int = 0) -> None:
    """`lead` bytes go first, untimed, as a model's weights would."""
    terms = size, count, pause, lead
    bare, ours = (times_of(link.start_client_end("time_uploads", by, *terms)) for by in ("bare", "outboard"))
    median, bare_median = statistics.median(ours), statistics.median(bare)
    ratios = f"ratio {median / bare_median:.2f}, of the means {sum(ours) / sum(bare):.2f}"
    print(f"{title:48} {median:6.3f} s  bare TCP {bare_median:6.3f} s  {ratios}", flush=True)


def print_spread(title: str, times: list[float]) -> None:
    print(f"{title:48} {statistics.median(times):6.3f} s  longest  {max(times):6.3f} s  of {len(times)}", flush=True)


def measure_uploads(link: Link) -> None:
    compare_uploads(link, "512 KiB, back to back", SMALL_UPLOAD, 24)
    compare_uploads(link, "512 KiB, 0.5 s apart", SMALL_UPLOAD, 12, 0.5)
    compare_uploads(link, "512 KiB after 8 MiB, back to back", SMALL_UPLOAD, 24, lead=8 << 20)
    compare_uploads(link, "512 KiB after 8 MiB, 0.15 s apart", SMALL_UPLOAD, 12, 0.15, lead=8 << 20)
    compare_uploads(link, "16 MiB", 16 << 20, 3)
    compare_uploads(link, "32 KiB, back to back", 32 << 10, 24)


def measure_loss(link: Link) -> None:
    link.control("loss", 20)
    compare_uploads(link, "512 KiB at 2% loss", SMALL_UPLOAD, 8)
    compare_uploads(link, "4 MiB at 2% loss", LARGE_UPLOAD, 3)
    link.control("loss", 0)


def measure_overtaking(link: Link) -> None:
    for size in (1 << 20, 128 << 10):
        receiver = link.start_server_end("receive_beside_bulk", link.library)
        sender = link.start_client_end("send_beside_bulk", link.library, size, link.lanes)
        print_spread(f"a small message beside 16 MiB in {size >> 10} KiB", times_of(receiver))
        sender.stop()


def measure_moves(link: Link) -> None:
    print_spread("a change of address", times_of(link.start_client_end("time_moves", 5, *link.route_options)))


MEASURES = {
    "uploads": measure_uploads,
    "loss": measure_loss,
    "overtaking": measure_overtaking,
    "moves": measure_moves,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=MEASURES, help="may be repeated")
    parser.add_argument("--rtt-ms", type=float, default=30)
    parser.add_argument("--mbit", type=int, default=40)
    parser.add_argument("--lanes", type=int, default=8, help="the default is that of 16 cores")
    parser.add_argument("--without-bbr", action="store_true", help="as on a kernel that does not allow it")
    parser.add_argument("--build-dir", type=lambda text: Path(text).resolve(), default=HERE.parent / "build")
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("only root can make the network namespaces")
    try:
        with tempfile.TemporaryDirectory() as folder, Link(options, Path(folder)) as link:
            link.open()
            for name in options.only or MEASURES:
                MEASURES[name](link)
    except (ProcessFailed, subprocess.CalledProcessError) as failure:
        sys.exit(f"real_tcp: {failure}")


if __name__ == "__main__":
    main()
