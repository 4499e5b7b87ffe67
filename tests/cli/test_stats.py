"""`outboard run --stats` and `--trace`, and the progress bar."""

import contextlib
import itertools
import json
import os
import pty
import re
import subprocess

import pytest
from launchers import clean_environment
from stats_rig import command, run, seconds_by_cause, slow_link


@pytest.fixture
def contract(build_dir):
    return build_dir / "tests/contract/contract"


def test_stats_put_each_wait_down_to_its_cause(remote, contract):
    with slow_link(remote, 10_000) as address:
        done = run(remote, "--stats", contract, "a_stall_and_a_pause", address=address)
    assert done.returncode == 0, done.stderr
    seconds = seconds_by_cause(done.stderr)
    round_trips = int(re.search(r"(\d+) round trips", done.stderr)[1])
    assert seconds["program"] >= 0.2, done.stderr
    assert seconds["network"] >= 0.009 * round_trips, done.stderr
    assert seconds["waiting for the GPU"] >= 0.2, done.stderr
    assert sum(seconds.values()) == pytest.approx(float(re.search(r"took ([\d.]+) s", done.stderr)[1]), abs=0.01)
    assert re.search(r"^outboard: +\d+\.\d+ s +\d+  cuCtxSynchronize$", done.stderr, re.M), done.stderr


def test_stats_of_a_command_that_fails_without_using_cuda(remote):
    done = run(remote, "--stats", "sh", "-c", "exit 3")
    assert done.returncode == 3
    assert "0 calls, 0 round trips" in done.stderr
    assert [cause for cause, seconds in seconds_by_cause(done.stderr).items() if seconds] in ([], ["program"])


def test_a_trace_has_every_wait_of_every_process(remote, contract, tmp_path):
    odd_name = tmp_path / 'a "b\\'
    odd_name.symlink_to(contract)
    script = '"$0" a_long_copy_each_way && "$1" a_stall_and_a_pause'
    files = ["--trace", tmp_path / "trace.json", "--report", tmp_path / "report.json"]
    done = run(remote, *files, "sh", "-c", script, contract, odd_name)
    assert (done.returncode, done.stderr) == (0, "")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["name"] == "process_name"] == ["contract", "a ?b?"]
    slices = [event for event in events if event["ph"] == "X"]
    for function, round_trips in remote.report["round_trips_by_function"].items():
        assert sum(event["name"] == function for event in slices) >= round_trips
    for name in ("upload", "download"):
        assert sum(event["args"]["bytes"] for event in slices if event["name"] == name) >= 8 << 20
    assert any(event["name"] == "batch" for event in slices)
    slices.sort(key=lambda event: (event["pid"], event["tid"], event["ts"], event["dur"]))
    for before, after in itertools.pairwise(slices):
        if (before["pid"], before["tid"]) == (after["pid"], after["tid"]):
            assert before["ts"] + before["dur"] <= after["ts"] + 0.002, (before, after)


def test_a_trace_that_cannot_be_made_is_refused_first(remote, tmp_path):
    for words, env, cause in [
        (["--trace", tmp_path / "missing/trace"], {}, "missing/trace"),
        (["--trace", tmp_path / "key"], {}, "key file"),
        (["--trace", tmp_path / "a", "--report", tmp_path / "a"], {}, "one file"),
        (["--trace", tmp_path / "a"], {"TMPDIR": str(tmp_path / "missing")}, "TMPDIR"),
    ]:
        done = run(remote, *words, "echo", "ran", env=env)
        assert (done.returncode != 0, done.stdout, cause in done.stderr) == (True, "", True), done.stderr


def test_a_stale_spool_name_harms_no_file(remote, contract, tmp_path):
    (tmp_path / "other").write_text("mine")
    remote.check(contract, "a_stall_and_a_pause", env={"OUTBOARD_TRACE_SPOOL": f"{tmp_path}/other:1:2"})
    assert (tmp_path / "other").read_text() == "mine"


def start_on_a_terminal(words):
    ours, theirs = pty.openpty()
    environment = clean_environment() | {"TERM": "xterm"}
    process = subprocess.Popen(words, env=environment, stdout=subprocess.DEVNULL, stderr=theirs)
    os.close(theirs)
    return process, ours


def read_terminal(process, terminal):
    shown = b""
    with contextlib.suppress(OSError):
        while text := os.read(terminal, 4096):
            shown += text
    os.close(terminal)
    assert process.wait() == 0, shown
    return shown.decode()


def test_a_bar_shows_long_transfers_on_a_terminal_only(remote, contract):
    subject = ["--no-cache", contract, "a_long_copy_each_way"]
    with contextlib.ExitStack() as links:
        shown, silenced, piped = (links.enter_context(slow_link(remote, 1000, 20)) for _ in range(3))
        terminals = [
            start_on_a_terminal(command(remote, *subject, address=shown)),
            start_on_a_terminal(command(remote, "--no-progress", *subject, address=silenced)),
        ]
        done = run(remote, "--stats", *subject, address=piped)
        text, nothing = (read_terminal(*each) for each in terminals)
    for label in ("sending", "receiving"):
        assert re.search(rf"\routboard: {label} \[#+-+\] [\d.]+ MB of [\d.]+ MB, [\d.]+ [kM]B/s, \d+ s left", text), (
            text
        )
    assert text.endswith("\r\033[K\r")
    assert nothing == ""
    assert "\r" not in done.stderr
    assert seconds_by_cause(done.stderr)["transfers"] >= 4, done.stderr  # Of the 6.7 that the bytes need.
