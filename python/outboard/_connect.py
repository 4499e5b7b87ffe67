"""`outboard run` for a process that is already running.

The command itself does the work, so every option and setting means the same here. It runs a placeholder that lives as
long as this process, and this process takes over the placeholder's environment.
"""

import ctypes
import importlib
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO

from . import _installation

PLACEHOLDER = r'command -p cat /proc/$$/environ && printf "\0" && read -r _; exit 0'
SHIMS = ("libcuda.so.1", "libnvidia-ml.so.1")
ABSENT = ("libnvcuvid.so.1", "libnvidia-encode.so.1", "libnvoptix.so.1")  # these only say that they cannot work
CUPTI = "liboutboard_cupti.so"  # stands in for NVIDIA's in libraries that are loaded after it
Option = str | int | bool | os.PathLike[str] | None

_lock = threading.Lock()
_job: subprocess.Popen[bytes] | None = None
_flags: list[str] = []


class ConnectError(RuntimeError):
    """`connect` failed. The message has the cause."""


def _to_flags(options: dict[str, Option]) -> list[str]:
    return [
        "--" + name.replace("_", "-") + ("" if value is True else f"={value}")
        for name, value in sorted(options.items())
        if value is not None and value is not False
    ]


def _is_loaded(library: str) -> bool:
    try:
        ctypes.CDLL(library, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _read_environment(output: IO[bytes]) -> dict[str, str] | None:
    text = b""
    while not text.endswith(b"\0\0"):
        piece = os.read(output.fileno(), 1 << 16)
        if not piece:
            return None
        text += piece
    return dict(entry.split("=", 1) for entry in os.fsdecode(text).split("\0") if "=" in entry)


def _relay(messages: IO[bytes], kept: list[str]) -> None:
    """Through sys.stderr, which a notebook shows."""
    for line in messages:
        kept[-9:] = [*kept[-8:], line.decode(errors="replace")]
        sys.stderr.write(kept[-1])


def _start(flags: list[str]) -> tuple[subprocess.Popen[bytes], dict[str, str]]:
    # In a session of its own, because a notebook's interrupt goes to the whole process group. SIGPIPE stays ignored, so
    # that the command can clean up after this process has gone.
    job = subprocess.Popen(
        [_installation.command(), "run", *flags, "--", "/bin/sh", "-c", PLACEHOLDER],
        env=os.environ,
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        restore_signals=False,
    )
    assert job.stdin and job.stdout
    messages: list[str] = []
    relay = threading.Thread(target=_relay, args=(job.stderr, messages), name="outboard-messages", daemon=True)
    relay.start()
    try:
        with job.stdout:
            environment = _read_environment(job.stdout)
        if environment is None:
            job.wait()
            relay.join(1)
            raise ConnectError("".join(messages).strip() or f"`outboard run` ended with status {job.returncode}")
    except BaseException:
        job.stdin.close()
        job.terminate()
        raise
    os.dup(job.stdin.fileno())  # never closed: the job must outlast the interpreter, as CUDA's exit handlers do
    return job, environment


def _first_folder(variable: str, environment: dict[str, str]) -> str:
    return environment[variable].partition(":")[0]


def _adopt(environment: dict[str, str]) -> None:
    shims = Path(_first_folder("LD_LIBRARY_PATH", environment))
    sys.path.insert(0, _first_folder("PYTHONPATH", environment))
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
    # The loader read LD_LIBRARY_PATH when the process began, but it looks among the loaded libraries first.
    aliases = [f"aliases/{shim.removesuffix('.1')}" for shim in (*SHIMS, *ABSENT)]
    for library in (*SHIMS, *ABSENT, *aliases, CUPTI):
        ctypes.CDLL(str(shims / library), os.RTLD_GLOBAL if library == CUPTI else os.RTLD_LOCAL)
    importlib.import_module("outboard_plugins").start()


def _check_torch() -> None:
    """Without this, a program that asked for CUDA too early would quietly stay on the CPU."""
    torch = sys.modules.get("torch")
    if torch is None:
        return
    if torch.version.cuda is None:
        print("outboard: warning: this PyTorch was built without CUDA, so it will not use the GPU", file=sys.stderr)
    elif not torch.cuda.is_available():
        raise ConnectError("PyTorch has already found that there is no GPU; restart Python, and connect first")


def connect(server: str | None = None, **options: Option) -> None:
    """Makes this process, and all that it starts, use the server's GPUs. Call it before the first use of CUDA.

    Each keyword is an option of `outboard run`: `key_file="lab.key"`, `via="ssh://box"`, `track_all_host_memory=True`.
    Calling it again with the same arguments does nothing, as does `connect()` under `outboard run`.
    """
    global _job, _flags
    flags = _to_flags({"server": server, **options})
    with _lock:
        if _job is not None:
            if flags != _flags:
                raise ConnectError("this process is already connected; restart Python to connect in another way")
        elif "OUTBOARD_JOB" in os.environ and not flags:
            return
        elif loaded := [shim for shim in SHIMS if _is_loaded(shim)]:
            # Where the machine has a driver of its own, importing PyTorch is enough to load it.
            too_late = "importing torch" if "torch" in sys.modules else "using CUDA"
            raise ConnectError(f"{loaded[0]} is already loaded; restart Python, and connect before {too_late}")
        else:
            job, environment = _start(flags)
            _adopt(environment)
            _job, _flags = job, flags
        _check_torch()
