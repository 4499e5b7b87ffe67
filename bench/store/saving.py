"""Times loops of writes with and without --store-dir, kills the store under each, and says how much was lost."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from .job import WIDTH, make_table

MIB = 1 << 20
BUILD = Path(__file__).parents[2] / "build"


def start_server(build: Path, folder: Path, is_saved: bool) -> tuple["subprocess.Popen[bytes]", str]:
    port_file = folder / "port"
    command = [build / "bin/outboard", "serve", "--listen", "127.0.0.1:0", "--port-file", port_file, "--no-cache"]
    command += ["--key-file", folder / "key", *(["--store-dir", folder / "store"] if is_saved else [])]
    server = subprocess.Popen([str(each) for each in command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not port_file.exists():
        if server.poll() is not None:
            raise SystemExit("the server did not start")
        time.sleep(0.01)
    return server, f"127.0.0.1:{port_file.read_text().strip()}"


def kill_store(server: int) -> None:
    for child in Path(f"/proc/{server}/task/{server}/children").read_text().split():
        if Path(f"/proc/{child}/comm").read_text() == "outboard-store\n":
            os.kill(int(child), signal.SIGKILL)
            while Path(f"/proc/{child}").exists():
                time.sleep(0.01)


def measure(options: argparse.Namespace, table_mib: int, rows: int | None, is_saved: bool) -> str:
    """Each step adds to so many random rows, or with None to all."""
    import outboard

    table = make_table(table_mib * MIB // (4 * WIDTH))
    generator = np.random.default_rng(0)

    def change() -> object:
        return table if rows is None else outboard.Rows(generator.integers(len(table), size=rows), table[:rows])

    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        server, address = start_server(options.build, Path(name), is_saved)
        try:
            with outboard.Store(address, key_file=f"{name}/key") as store:
                version = store.put("table", table)
                replies = [(time.monotonic(), version)]
                end = replies[0][0] + options.seconds + random.uniform(0, 5)
                while replies[-1][0] < end:
                    version = store.send({"table": change()}, outboard.Update.add())
                    replies.append((time.monotonic(), version))
                killed_at = time.monotonic()
                kill_store(server.pid)
            steps = np.diff([at for at, _ in replies])
            figures = f"{1 / steps.mean():,.1f} | {steps.max() * 1000:,.0f} ms"
            if not is_saved:
                return figures
            with outboard.Store(address, key_file=f"{name}/key", timeout=60) as store:
                kept = store.usage().version
            return f"{figures} | {max((killed_at - at for at, version in replies if version > kept), default=0):.1f} s"
        finally:
            server.terminate()
            server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to try")
    parser.add_argument("--seconds", type=float, default=20)
    options = parser.parse_args()
    sys.path.insert(0, str(options.build / "lib/python"))
    warnings.simplefilter("ignore", RuntimeWarning)
    print(
        "| each step changes | in memory: steps a second | longest step | saved: steps a second | longest step | lost |"
    )
    print("|---|---:|---:|---:|---:|---:|")
    for table_mib, rows in (2048, 16), (2048, 4096), (64, None), (1024, None):
        figures = (measure(options, table_mib, rows, is_saved) for is_saved in (False, True))
        print(f"| {f'{rows:,} rows' if rows else 'all'} of {table_mib:,} MiB | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
