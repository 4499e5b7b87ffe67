"""One stream's upload holds up no other's work, and all that is ordered after it still waits."""

import importlib.util
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from launchers import PATIENCE_SECONDS, clean_environment

CONTRACTS = re.findall(r"^CONTRACT\((\w+)\)", Path(__file__).with_name("background.c").read_text(), re.M)
PREFETCHER = """
import time, torch
side, weights, state = torch.cuda.Stream(), torch.ones(1000, device="cuda"), torch.zeros((), device="cuda")
for size in (1 << 18, 12 << 20, 12 << 20):
    batch = torch.randint(0, 256, (size,), dtype=torch.uint8).pin_memory()
    with torch.cuda.stream(side):
        loaded = batch.to("cuda", non_blocking=True)
        doubled = loaded.long() * 2
        ready = side.record_event()
    times = []
    while not times or not ready.query():
        began = time.monotonic()
        state += (weights * torch.tensor(2.0).to("cuda", non_blocking=True)).sum()
        state.item()
        times.append(time.monotonic() - began)
    torch.cuda.current_stream().wait_event(ready)
    assert doubled.sum().item() == 2 * batch.sum().item()
    print(len(times), round(max(times) * 1000))
"""
PLAIN = {"OUTBOARD_NO_CACHE": "1", "OUTBOARD_NO_COMPRESSION": "1"}


@pytest.mark.parametrize(
    ("way", "settings"),
    [
        ("pinned", {}),
        ("pageable", PLAIN),
        ("loader", {}),
        ("legacy", {}),
        ("many", {}),
        ("rows", {}),
        ("two-uploads", {}),
    ],
)
def test_steps_finish_before_an_earlier_upload(remote, contract, slow_down, way, settings):
    slow_down(10, 60)
    said = remote.check(contract, "steps_beside_an_upload", env={"WAY": way} | settings)
    print("steps, the longest in ms, the upload in ms, the first step in ms:", said)
    assert int(said.split()[0]) >= 3


@pytest.mark.gpu
@pytest.mark.usefixtures("plain_build")
@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs PyTorch")
def test_pytorch_trains_while_it_prefetches(remote, slow_down):
    slow_down(10, 80)
    said = remote.check(sys.executable, "-c", PREFETCHER)
    print("for each batch, steps and the longest in ms:", said)
    assert int(said.split()[-2]) >= 3


def test_strict_sync_keeps_the_order_of_the_calls(remote, contract, slow_down):
    """Once the bytes are there, the device may still finish some steps before their copy."""
    slow_down(1, 60)
    said = remote.check(contract, "steps_beside_an_upload", env={"WAY": "pinned", "OUTBOARD_STRICT_SYNC": "1"})
    _, _, upload_ms, first_step_ms = map(int, said.split()[:4])
    assert first_step_ms > upload_ms / 2


@pytest.mark.parametrize("name", CONTRACTS)
def test_order_holds_when_the_bytes_come_late(remote, contract, slow_down, name):
    slow_down(5, 100)
    assert remote.check(contract, name) == "ok\n"


def test_order_holds_through_cuts(remote, contract, slow_down):
    relay = slow_down(5, 100)
    command = remote.command(contract, "what_is_ordered_after_a_long_upload_sees_it")
    with subprocess.Popen(command, env=clean_environment(), stdout=subprocess.PIPE, text=True) as program:
        for _ in range(4):
            time.sleep(0.4)
            relay.send_signal(signal.SIGUSR1)
        assert program.communicate(timeout=PATIENCE_SECONDS)[0] == "ok\n"
