"""The plug-ins in a real job, over a link of 20 ms, against a native run."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


@pytest.mark.gpu
@pytest.mark.usefixtures("plain_build")
@pytest.mark.parametrize(
    ("script", "most_round_trips"),
    [("generate_cases.py", {"fixed_length": 1, "streamed_batch_to_the_end": 6}), ("print_cases.py", {"printing": 1})],
    ids=["generate", "print"],
)
def test_output_is_native_and_seldom_waits(direct, remote, build_dir, script, most_round_trips):
    pytest.importorskip("transformers")
    command = [sys.executable, Path(__file__).with_name(script)]
    relaying = [build_dir / "bin/slow_link", "0", remote.address.split(":")[1], "20000"]
    with ThreadPoolExecutor(1) as pool, subprocess.Popen(relaying, stdout=subprocess.PIPE) as relay:
        try:
            remote.address = f"127.0.0.1:{int(relay.stdout.readline())}"
            native = pool.submit(direct.check, *command)
            relaxed = remote.run(*command, env={"OUTBOARD_RELAXED": "1"})
        finally:
            relay.kill()
    print(relaxed.stderr, remote.report["round_trips_by_function"])
    assert (relaxed.returncode, relaxed.stdout.splitlines()) == (0, native.result().splitlines())
    assert "does not speed up" not in relaxed.stderr
    counts = dict(re.findall(r"round trips of (\w+): (\d+)", relaxed.stderr))
    assert {name: counts[name] for name, most in most_round_trips.items() if int(counts[name]) > most} == {}
