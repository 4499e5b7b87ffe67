"""Compression in both directions. mover.c checks every byte."""

import signal

import pytest
from content_rig import MIB, OVERHEAD

NO_CACHE = {"OUTBOARD_NO_CACHE": "1"}


@pytest.mark.parametrize(
    ("kind", "size", "how", "share"),
    [
        ("bf16", 3 * MIB + 300003, "pinned", 0.7),
        ("fp32", 3 * MIB + 300002, "", 0.86),
        ("bf16", 3000000, "rows", 0.7),
        ("pixels", 3 * MIB + 300001, "pinned", 0.2),
        ("noise", 2 * MIB + 1, "", 1),
    ],
)
def test_floats_shrink_both_ways_and_noise_does_not_grow(server, kind, size, how, share):
    assert server.move(f"{kind}:1:{size}:{how}", env=NO_CACHE) < share * size + 20000
    assert server.report["bytes_received"] < share * size + 50000


def test_a_copy_longer_than_the_window(server):
    assert server.move(f"zeros:0:{68 * MIB}", env=NO_CACHE) < OVERHEAD
    assert server.report["bytes_received"] < OVERHEAD


def test_an_asynchronous_copy_returns_though_the_worker_takes_nothing(server):
    with server.pausing(f"zeros:0:{66 * MIB}:held") as program:
        server.relay.send_signal(signal.SIGSTOP)
        try:
            print(file=program.stdin, flush=True)
            assert program.stdout.readline() == "paused\n"
        finally:
            server.relay.send_signal(signal.SIGCONT)


def test_a_fast_link_is_left_alone(serve):
    server = serve(test_link_rate="3000000000")
    assert server.move(f"zeros:0:{2 * MIB}", f"zeros:0:{2 * MIB}:pinned", f"module:1:{MIB}") > 5 * MIB
    assert server.report["bytes_received"] > 4 * MIB
    assert not server.entries()


def test_a_link_that_is_really_timed(serve):
    """So few bytes never make a link count as fast. Those that are cached make way for a timing."""
    server = serve(test_link_rate="0")
    assert server.fill(f"bf16:1:{MIB}", until=1) < 0.7 * MIB
    assert MIB / 8 < server.move(f"bf16:1:{MIB}") < MIB / 8 + OVERHEAD
    assert server.move(f"bf16:2:{2 * MIB}") < 1.8 * MIB
    assert server.report["bytes_received"] < 1.8 * MIB


def test_it_can_be_turned_off(server):
    assert server.move(f"zeros:0:{2 * MIB}", env=NO_CACHE | {"OUTBOARD_NO_COMPRESSION": "1"}) > 2 * MIB
    assert 2 * MIB < server.report["bytes_received"] < 2 * MIB + OVERHEAD
