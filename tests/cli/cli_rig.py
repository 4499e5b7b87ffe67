"""Starts the `outboard` command in a scratch home, and cleans up after it."""

import contextlib
import os
import socket
import struct
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from launchers import SANITIZER_REPORT

PATIENCE = 20
GREETING = struct.Struct("<8sIHH16s32s")
VERDICT = struct.Struct("<I380s32s")
OTHER_KEY = "5e" * 32


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.005)
    return result


def process_fields(pid):
    """The fields of /proc/PID/stat from the state on, or nothing once the process has gone."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return []


def process_name(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text().strip()
    return ""


def is_gone(pid):
    return process_fields(pid)[:1] in ([], ["Z"])


def children(parent):
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [pid for pid in pids if process_fields(pid)[1:2] == [str(parent)]]


def assert_one_line(result, *phrases, status=1):
    assert (result.returncode, result.stdout) == (status, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("outboard: ")
    for phrase in phrases:
        assert phrase in line


def greeting(version=2, request=1, session=b""):
    return GREETING.pack(b"OUTBOARD", version, request, 0, session, b"nonce")


@contextlib.contextmanager
def mock_server(answer):
    """Yields the address of a server that answers a greeting with `answer` (None: hangs up) and then keeps quiet."""

    def serve():
        connection, _ = listener.accept()
        with connection, contextlib.suppress(ConnectionError):
            connection.recv(GREETING.size, socket.MSG_WAITALL)
            if answer is not None:
                connection.sendall(answer)
                while connection.recv(4096):
                    pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@dataclass
class Served:
    process: subprocess.Popen
    port: int
    log: Path

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE)

    def workers(self):
        return [pid for pid in children(self.process.pid) if process_name(pid) == "outboard-worker"]

    def standbys(self):
        return [pid for pid in children(self.process.pid) if process_name(pid) == "outboard-spare"]

    def wait_until_idle(self):
        wait_until(lambda: "GPU" in self.log.read_text() and not self.workers())


class Rig:
    def __init__(self, build_dir, home):
        self.build_dir = build_dir
        self.home = home
        self.outboard = build_dir / "bin/outboard"
        self.member = build_dir / "tests/cli/cli_member"
        self.driver = build_dir / "test-driver/libcuda.so.1"
        self.key_file = home / ".config/outboard/key"
        self.environment = {name: value for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")}
        self.environment |= {"HOME": str(home), "PATH": os.defpath}
        self.processes = []

    def start(self, *command, env=None, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        options = {**pipes, "text": True, "cwd": self.home, **options}
        process = subprocess.Popen(list(map(str, command)), env=self.environment | (env or {}), **options)
        self.processes.append(process)
        return process

    def finish(self, *command, stdin_text="", **options):
        process = self.start(*command, **options)
        stdout, stderr = process.communicate(stdin_text, timeout=PATIENCE)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def cli(self, *arguments, **options):
        return self.finish(self.outboard, *arguments, **options)

    def serve(self, *arguments, prefix=(), **options):
        """Later clients find this server through their environment, and its key in the default place."""
        port_file, log = (self.home / f"server-{len(self.processes)}.{suffix}" for suffix in ("port", "log"))
        defaults = ["--listen", "127.0.0.1:0", "--port-file", port_file, "--driver", self.driver]
        with log.open("w") as stderr:
            process = self.start(*prefix, self.outboard, "serve", *defaults, *arguments, stderr=stderr, **options)
        wait_until(lambda: port_file.exists() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        served = Served(process, int(port_file.read_text()), log)
        self.environment["OUTBOARD_SERVER"] = served.address
        return served

    def hold_session(self, served, *steps, prefix=(), **options):
        """Returns the process that was started, the member's pid and its worker's."""
        before = set(served.workers())
        process = self.start(*prefix, self.member, *steps, "hold", **options)
        member = int(process.stdout.readline())
        (worker,) = set(served.workers()) - before
        return process, member, worker

    def close(self):
        for process in reversed(self.processes):
            process.kill()
            with process:
                pass
        for log in self.home.glob("server-*.log"):
            assert not SANITIZER_REPORT.search(log.read_text()), log.read_text()
