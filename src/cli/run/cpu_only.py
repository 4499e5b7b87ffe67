"""Has a job end with a line that says why it never used the GPU, if its PyTorch was built without CUDA.

`sitecustomize` imports this, as `_outboard_cpu_only`, in every interpreter of a job. So it loads nothing until the end.
"""

import atexit
import os
import sys

REMARK = 4  # OB_JOB_REMARK in job_socket.h


def _tell_monitor(job: str, text: str) -> None:
    import socket

    with socket.socket(socket.AF_UNIX) as monitor:
        monitor.settimeout(1)
        if monitor.connect_ex("\0" + job) == 0:
            monitor.sendall(REMARK.to_bytes(4, sys.byteorder) + text.encode())
            monitor.recv(1)  # It closes the socket once it has spoken.


def _check(job: str) -> None:
    version = sys.modules.get("torch.version")
    if version is None or getattr(version, "cuda", "unknown") is not None:
        return
    import contextlib

    with contextlib.suppress(OSError):
        _tell_monitor(
            job,
            f"this job never used the GPU, because its PyTorch ({getattr(version, '__version__', '?')}) was built "
            "without CUDA; install a build with CUDA, which needs no GPU or driver on this machine",
        )


atexit.register(_check, os.environ["OUTBOARD_JOB"])
