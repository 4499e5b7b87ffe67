import contextlib
import subprocess

import pytest


@pytest.fixture
def contract(build_dir):
    return build_dir / "tests/contract/contract"


@pytest.fixture
def extra_round_trips(contract):
    """How many more round trips a subject makes when it takes a hundred more steps."""

    def count(remote, name):
        counts = []
        for steps in (10, 110):
            remote.check(contract, name, env={"STEPS": str(steps)})
            counts.append(remote.report["round_trips"])
        return counts[1] - counts[0]

    return count


@pytest.fixture
def slow_down(remote, build_dir):
    """Puts a relay with that round trip and rate in front of `remote`, and returns the relay's process."""
    with contextlib.ExitStack() as running:

        def start(milliseconds, megabits):
            port = remote.address.split(":")[1]
            command = [build_dir / "bin/slow_link", "0", port, str(milliseconds * 1000), str(megabits)]
            relay = running.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
            running.callback(relay.terminate)
            remote.address = f"127.0.0.1:{int(relay.stdout.readline())}"
            return relay

        yield start
