"""A server, its clients, and what must hold of them whatever has gone wrong."""

import contextlib
import os
import re
import signal
import subprocess
import time
from dataclasses import dataclass

from cli.cli_rig import is_gone, process_fields, process_name
from launchers import SANITIZER_REPORT, clean_environment, reserve_port

PATIENCE = 30
GAVE_UP, WRONG = 3, 4  # as in steps.h
CUDA_OUT_OF_MEMORY, STORE_CLOSED = 2, 3
ROUTINE = re.compile(r"outboard: the connection to \S+ (dropped|is back)|outboard: warning")


class Violation(AssertionError):
    pass


def require(condition, promise):
    if not condition:
        raise Violation(promise)


@dataclass
class Ended:
    status: int
    out: str
    err: str

    def numbers(self, word):
        return [int(number) for number in re.findall(rf"^{word} (\d+)", self.out, re.M)]

    def says_why(self):
        """Outboard has printed a reason, or the call's own result is one."""
        has_line = any(line.startswith("outboard: ") and not ROUTINE.match(line) for line in self.err.splitlines())
        store_has_said = re.search(r"^failed \d+ because \S", self.out, re.M)
        return has_line or store_has_said or self.numbers("failed")[:1] == [CUDA_OUT_OF_MEMORY]


class Stage:
    """A context manager. The server keeps its files in `home`, and what each process prints goes to `folder`."""

    def __init__(self, build_dir, folder, on_gpu=False):
        self.build_dir, self.folder, self.home = build_dir, folder, folder / "home"
        self.outboard = build_dir / "bin/outboard"
        self.driver = [] if on_gpu else ["--driver", build_dir / "test-driver/libcuda.so.1"]
        self.reservation = reserve_port()
        self.port = self.reservation.getsockname()[1]
        self.listen = f"127.0.0.1:{self.port}"
        self.environment = clean_environment() | {"HOME": str(self.home), "OUTBOARD_SERVER": self.listen}
        self.environment["OUTBOARD_LANES"] = "2"
        self.prefix, self.run_options, self.processes, self.server = [], [], [], None
        self.parents = dict.fromkeys(os.listdir("/proc"))
        self.while_waiting = lambda: None
        self.home.mkdir(parents=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        self.reservation.close()

    def wait(self, condition, promise, interval=0.005):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            require(time.monotonic() < deadline, f"{promise} within {PATIENCE} s")
            self.while_waiting()
            time.sleep(interval)
        return result

    def start(self, name, *command, log=None):
        stem = self.folder / f"{len(self.processes):02}-{name}"
        with open(f"{stem}.out", "w") as out, open(log or f"{stem}.err", "a") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "start_new_session": True}
            process = subprocess.Popen([*self.prefix, *command], env=self.environment, **options)
        process.stem = stem
        self.processes.append(process)
        return process

    def so_far(self, process):
        files = (process.stem.with_suffix(suffix) for suffix in (".out", ".err"))
        return Ended(process.poll(), *(file.read_text(errors="replace") if file.exists() else "" for file in files))

    def finish(self, process):
        self.wait(lambda: process.poll() is not None, f"{process.stem.name} ends")
        ended = self.so_far(process)
        require(ended.status != WRONG, "every result is right")
        return ended

    def command(self, *arguments):
        return self.finish(self.start("command", self.outboard, *arguments))

    def serve(self, *options, log=None):
        """Whether it has started."""
        port_file = self.folder / f"port-{len(self.processes)}"
        command = [self.outboard, "serve", "--listen", self.listen, "--port-file", port_file, *self.driver, *options]
        self.server = self.start("serve", *command, log=log)
        self.wait(lambda: port_file.exists() or self.server.poll() is not None, "the server starts or ends")
        return port_file.exists()

    def stop_server(self, how=signal.SIGINT):
        family = self.children()
        self.server.send_signal(how)
        status = self.finish(self.server).status
        require(how == signal.SIGKILL or status == 0, "the server stops cleanly")
        self.wait_until_gone(family)

    def start_relay(self):
        relay = self.start("relay", self.build_dir / "bin/slow_link", "0", str(self.port), "0")
        port = self.wait(lambda: self.so_far(relay).out, "the relay starts").strip()
        self.environment |= {"OUTBOARD_SERVER": f"127.0.0.1:{port}", "RELAY_PID": str(relay.pid)}

    def start_gpu_work(self, steps, *options):
        program = self.build_dir / "tests/faults/gpu_work"
        return self.start("gpu", self.outboard, "run", *self.run_options, *options, "--", program, *steps.split())

    def start_store_work(self, steps):
        return self.start("store", self.build_dir / "tests/faults/store_work", *steps.split())

    def children(self):
        """The server's. Looking at every process of the machine would take longer than the scenario."""
        listed = {name for name in os.listdir("/proc") if name.isdigit()}
        new = listed - self.parents.keys()
        self.parents = {name: self.parents.get(name) for name in listed}
        self.parents |= {name: process_fields(name)[1:2] for name in new}
        return [int(name) for name, parent in self.parents.items() if parent == [str(self.server.pid)]]

    def helpers(self, name):
        return [pid for pid in self.children() if process_name(pid) == name]

    def wait_until_gone(self, pids):
        self.wait(lambda: all(map(is_gone, pids)), "the server's processes leave, and free the GPU,")

    def wait_for_workers(self):
        self.wait_until_gone(self.helpers("outboard-worker"))

    def server_descriptors(self):
        """Leaves out the one that it has for each child. A child that came or went meanwhile would spoil the count."""
        while True:
            children = self.children()
            descriptors = os.listdir(f"/proc/{self.server.pid}/fd")
            if self.children() == children:
                return len(descriptors) - len(children)

    def transcript(self):
        parts = []
        for file in sorted(self.folder.glob("[0-9][0-9]-*")):
            with contextlib.suppress(OSError):
                lines = file.read_text(errors="replace").splitlines()
                shown = lines if len(lines) <= 40 else [*lines[:30], "...", *lines[-10:]]
                parts += [f"--- {file.name}", *shown] if lines else []
        return "\n".join(parts)

    def require_no_sanitizer_report(self):
        logs = self.folder.glob("*.err")
        require(
            not any(SANITIZER_REPORT.search(log.read_text(errors="replace")) for log in logs), "sanitizers are quiet"
        )


def require_clear_end(ended):
    require(ended.status in (0, 1, 2, GAVE_UP, 126), f"the program is not ended by a crash (status {ended.status})")
    require((ended.status == 0 and not ended.numbers("failed")) or ended.says_why(), "a failure says why")


class Promises:
    """The generations at which the store may be, given all that it has told store_work.c."""

    def __init__(self, saved=0):
        self.in_memory, self.on_disk = {saved}, {saved}

    def note(self, ended, store_died=False):
        """With `store_died`, that may have happened at any point."""
        pending = None
        for word, number in re.findall(r"^(writing|wrote|saved|read|failed) (\d+)", ended.out, re.M):
            value = int(number)
            if word == "writing":
                pending = value
            elif word == "wrote":
                self.in_memory, pending = {value}, None
                self.on_disk.add(value)  # it is saved in the background
            elif word == "failed":
                self.in_memory |= {pending} if value == STORE_CLOSED and pending else set()
                pending = None
            elif word == "saved":
                self.on_disk = {value}
            else:
                allowed = self.in_memory | (self.on_disk if store_died else set())
                require(value in allowed, f"the store keeps what it acknowledged: {value} is not in {sorted(allowed)}")
                self.in_memory = {value}
        self.in_memory |= {pending} if pending else set()
        if ended.status != 0:  # a snapshot that was not acknowledged may have been made
            self.on_disk |= self.in_memory
        if store_died:
            self.in_memory |= self.on_disk

    def note_restart(self):
        self.in_memory = set(self.on_disk)
