"""One stream's upload holds up no other's work, and all that is ordered after it still waits."""

import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from launchers import PATIENCE_SECONDS, clean_environment

CONTRACTS = re.findall(r"^CONTRACT\((\w+)\)", Path(__file__).with_name("background.c").read_text(), re.M)
PLAIN = {"OUTBOARD_NO_CACHE": "1", "OUTBOARD_NO_COMPRESSION": "1"}


@pytest.mark.parametrize(
    ("way", "settings"),
    [("pinned", {}), ("pageable", PLAIN), ("loader", {}), ("legacy", {}), ("many", {}), ("two-uploads", {})],
)
def test_steps_finish_before_an_earlier_upload(remote, contract, slow_down, way, settings):
    slow_down(10, 60)
    said = remote.check(contract, "steps_beside_an_upload", env={"WAY": way} | settings)
    print("steps, the longest in ms, the upload in ms:", said)
    assert int(said.split()[0]) >= 3


def test_strict_sync_keeps_the_order_of_the_calls(remote, contract, slow_down):
    slow_down(1, 200)
    said = remote.check(contract, "steps_beside_an_upload", env={"WAY": "pinned", "OUTBOARD_STRICT_SYNC": "1"})
    assert int(said.split()[0]) <= 1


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
