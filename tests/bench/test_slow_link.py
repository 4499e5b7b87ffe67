"""The delaying relay. Only lower bounds on time are asserted, which a busy machine cannot break."""

import contextlib
import json
import random
import signal
import socket
import subprocess
import time

import pytest


@pytest.fixture
def connect(build_dir):
    """Returns the relay and the two ends of a connection through it."""
    with contextlib.ExitStack() as stack:

        def through(*link):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            command = [build_dir / "bin/slow_link", "0", str(listener.getsockname()[1]), *link]
            relay = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(relay.kill)
            client = stack.enter_context(socket.create_connection(("127.0.0.1", int(relay.stdout.readline()))))
            return relay, client, stack.enter_context(listener.accept()[0])

        yield through


def test_a_round_trip_is_delayed_and_counted(connect):
    relay, client, server = connect("50000")
    started = time.monotonic()
    client.sendall(b"?")
    server.sendall(server.recv(1) * 2)
    assert client.recv(2, socket.MSG_WAITALL) == b"??"
    assert time.monotonic() - started >= 0.05
    relay.terminate()
    assert json.loads(relay.stdout.read()) == {"bytes_up": 1, "bytes_down": 2}


def test_the_rate_is_capped_and_the_bytes_are_intact(connect):
    _, client, server = connect("0", "80")
    data = random.Random(1).randbytes(1_000_000)
    started = time.monotonic()
    client.sendall(data)
    client.close()
    assert server.recv(len(data) + 1, socket.MSG_WAITALL) == data
    assert time.monotonic() - started >= 0.1


def test_a_signal_cuts_connections(connect):
    relay, client, server = connect("0")
    client.sendall(b"x")
    assert server.recv(1) == b"x"
    relay.send_signal(signal.SIGUSR1)
    assert (client.recv(1), server.recv(1)) == (b"", b"")


def test_a_bad_number_is_refused(build_dir):
    done = subprocess.run([build_dir / "bin/slow_link", "0", "70000", "0"], capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "'70000' is not a number from 1 to 65535" in done.stderr
