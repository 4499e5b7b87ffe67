"""Peers without a key get no worker, hold a bounded number of connections, and displace no client."""

import contextlib
import hmac
import os
import random
import re
import select
import socket

import pytest
from cli_rig import GREETING, PATIENCE, VERDICT, greeting, wait_until

FEW_DESCRIPTORS = ["sh", "-c", 'ulimit -n 128; exec "$@"', "sh"]
PLACES = 64  # half of those
CHECK, ACCEPTED = 4, 1
NOISE = [b"", b"OUTB", b"GET / HTTP/1.1\r\n\r\n", random.Random(1).randbytes(3000)]
PRETENCE = [greeting(), greeting() + bytes(31), greeting() + bytes(32)]


@pytest.fixture
def flood():
    with contextlib.ExitStack() as stack:

        def open_many(port, openings, source="127.0.0.1"):
            peers = []
            for number in range(5 * PLACES):
                peers.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE, (source, 0))))
                peers[-1].send(openings[number % len(openings)])
            return peers

        yield open_many


def count_open(peers):
    hangups = select.poll()
    for peer in peers:
        hangups.register(peer, select.POLLRDHUP)
    return len(peers) - len(hangups.poll(0))


def metrics_port(served):
    return int(re.search(r"/healthz are on 127.0.0.1:(\d+)", served.log.read_text()).group(1))


def test_they_get_no_worker_and_a_client_is_served_while_they_wait(rig, flood):
    served = rig.serve(prefix=FEW_DESCRIPTORS)
    served.wait_until_idle()
    strangers = flood(served.port, NOISE + PRETENCE)
    rig.hold_session(served)
    assert 0 < count_open(strangers) <= PLACES
    assert len(served.workers()) == 1
    assert len(served.log.read_text().splitlines()) < 10


@pytest.mark.parametrize(
    ("openings", "source"), [(NOISE, "127.0.0.1"), (NOISE + PRETENCE, "127.0.0.2")], ids=["same host", "another host"]
)
def test_a_slow_client_keeps_its_place_however_many_come_after_it(rig, flood, openings, source):
    served = rig.serve(prefix=FEW_DESCRIPTORS)
    served.wait_until_idle()
    with served.connect() as client:
        client.sendall(greeting(request=CHECK))
        transcript = greeting(request=CHECK) + client.recv(GREETING.size, socket.MSG_WAITALL)
        strangers = flood(served.port, openings, source)
        wait_until(lambda: count_open(strangers) < PLACES)
        client.sendall(hmac.digest(bytes.fromhex(rig.key_file.read_text()), b"C" + transcript, "sha256"))
        assert VERDICT.unpack(client.recv(VERDICT.size, socket.MSG_WAITALL))[0] == ACCEPTED


def test_the_port_for_metrics_cannot_take_the_clients_descriptors(rig, flood):
    served = rig.serve("--metrics", "127.0.0.1:0", prefix=FEW_DESCRIPTORS)
    served.wait_until_idle()
    strangers = flood(metrics_port(served), [b"", b"GET /met"])
    wait_until(lambda: count_open(strangers) <= 32)
    assert count_open(strangers[-32:]) == 32, "the rest were displaced, and did not time out"
    rig.hold_session(served)
    assert len(os.listdir(f"/proc/{served.process.pid}/fd")) < PLACES


def test_requests_for_metrics_that_nobody_collects_are_not_buffered(rig):
    served = rig.serve("--metrics", "127.0.0.1:0")
    served.wait_until_idle()
    requests = b"GET /metrics HTTP/1.1\r\n\r\n" * 40_000
    with socket.create_connection(("127.0.0.1", metrics_port(served)), timeout=0.5) as peer, pytest.raises(OSError):
        for _ in range(64):
            peer.sendall(requests)
