"""Stands in for `outboard serve` and `outboard run`, so that the harness can be given counts that are known."""

import os
import socket
import sys
from pathlib import Path


def option(name):
    return sys.argv[sys.argv.index(name) + 1]


if sys.argv[1] == "serve":
    listener = socket.create_server(("127.0.0.1", 0))
    Path(option("--port-file")).write_text(f"{listener.getsockname()[1]}\n")
    while True:
        listener.accept()[0].close()

command = sys.argv[sys.argv.index("--") + 1 :]
os.environ["MOCK_DRIVER"] = str(Path(sys.argv[0]).parents[1] / "lib/outboard/libcuda.so.1")
os.environ["MOCK_SERVER"] = option("--server")
os.execv(command[0], command)
