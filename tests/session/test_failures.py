"""What a CUDA program and its user are told when a session goes wrong, and what a worker makes of bad commands."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from launchers import ThroughOutboard, clean_environment, run_to_end

needs_test_driver = pytest.mark.skipif("config.getoption('--gpu')", reason="needs the test driver")


def our_lines(stderr):
    return [line for line in stderr.splitlines() if line.startswith("outboard: ")]


def without_run(launcher):
    """The variables that make the shim work with no check of the server beforehand."""
    return clean_environment() | {
        "LD_LIBRARY_PATH": str(launcher.build_dir / "lib/outboard"),
        "OUTBOARD_SERVER": launcher.address,
        "OUTBOARD_KEY_FILE": str(launcher.folder / "key"),
    }


def children_of(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
        except OSError:
            continue
    return found


@needs_test_driver
def test_a_runtime_newer_than_the_servers_driver(build_dir, tmp_path):
    with ThroughOutboard(build_dir, False, tmp_path, {"OUTBOARD_TEST_DRIVER_VERSION": "12080"}) as remote:
        done = remote.run(build_dir / "examples/saxpy")
    (line,) = our_lines(done.stderr)
    assert done.returncode != 0
    assert f"needs CUDA 13, but the driver on {remote.address} supports only 12.8; upgrade that driver" in line


@needs_test_driver
def test_the_shim_alone_says_that_the_server_has_no_gpu(build_dir, tmp_path):
    with ThroughOutboard(build_dir, False, tmp_path, {"OUTBOARD_TEST_DEVICES": "0"}) as remote:
        done = run_to_end([build_dir / "examples/saxpy"], without_run(remote))
    (line,) = our_lines(done.stderr)
    assert done.returncode != 0
    assert f"the server at {remote.address} has no GPU" in line


def test_the_shim_alone_says_that_there_is_no_server(build_dir, on_gpu, tmp_path):
    with ThroughOutboard(build_dir, on_gpu, tmp_path) as remote:
        environment = without_run(remote)
    done = run_to_end([build_dir / "examples/saxpy"], environment)
    (line,) = our_lines(done.stderr)
    assert done.returncode != 0
    assert "cannot reach a server" in line


@pytest.mark.parametrize("doing", ["waiting", "polling", "posting"])
@pytest.mark.parametrize("death", ["worker killed", "server stopped"])
def test_a_server_that_dies_mid_run(remote, build_dir, doing, death):
    command = remote.command(build_dir / "tests/contract/contract", f"lose_the_server_while_{doing}")
    with subprocess.Popen(
        command, env=clean_environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as program:
        try:
            assert program.stdout.readline() == "ready\n"
            time.sleep(0.3)  # lets it get to where it blocks
            if death == "server stopped":
                remote.server.send_signal(signal.SIGINT)
            else:
                for worker in children_of(remote.server.pid):
                    os.kill(worker, signal.SIGKILL)
            stdout, stderr = program.communicate(timeout=5)
        finally:
            program.kill()
    assert (program.returncode, stdout) == (0, "ok\n"), stderr
    (line,) = our_lines(stderr)
    assert f"lost the server at {remote.address}" in line
    assert "check that `outboard serve` is running there" in line


def test_an_unsupported_call_names_itself_once(remote, build_dir):
    done = remote.run(build_dir / "tests/contract/contract", "call_something_unsupported_twice")
    assert done.stdout == "ok\n"
    assert done.stderr == "outboard: cuDestroyExternalMemory is not supported on a remote GPU\n"


@pytest.mark.parametrize(
    ("mistake", "answer"),
    [
        ("other-build", "install the same build of Outboard"),
        ("unknown-message", "unknown message 99"),
        ("huge-message", "a message of 33554441 bytes"),
        ("unknown-command", "unknown command"),
        ("local-command", "unknown command"),
        ("command-past-batch", "malformed batch"),
        ("no-such-thread", "malformed batch"),
        ("too-few-arguments", "malformed arguments for cuMemAlloc_v2"),
        ("count-past-block", "malformed arguments for obUpload"),
        ("missing-bulk", "malformed arguments for obUploadBulk"),
        ("unasked-host-call", "a host call that was not made"),
        ("made-up-handle", "CUDA_ERROR_INVALID_HANDLE"),
        ("handle-of-another-kind", "CUDA_ERROR_INVALID_HANDLE"),
        ("made-up-handle-in-a-struct", "CUDA_ERROR_INVALID_HANDLE"),
        ("pointer-in-a-struct", "CUDA_ERROR_INVALID_VALUE"),
        ("pointer-without-its-bytes", "malformed arguments for obGraphCaptureCopy"),
        ("pointer-with-too-few-bytes", "malformed arguments for obGraphCaptureCopy"),
        ("primary-released-by-another-name", "CUDA_ERROR_INVALID_VALUE"),
        ("primary-retained-by-another-name", "CUDA_ERROR_INVALID_VALUE"),
        ("primary-destroyed", "CUDA_SUCCESS"),
        ("huge-output", "CUDA_ERROR_INVALID_VALUE"),
        ("workers-own-memory", "CUDA_ERROR_INVALID_VALUE"),
        ("unallocated-graph-memory", "CUDA_ERROR_INVALID_VALUE"),
    ],
)
def test_the_worker_checks_what_it_reads(remote, build_dir, mistake, answer):
    assert answer in remote.check(build_dir / "tests/session/bad_commands", mistake)


@needs_test_driver
def test_random_commands_are_answered_or_refused(remote, build_dir):
    assert remote.check(build_dir / "tests/session/bad_commands", "noise", "1").startswith("survived")


@needs_test_driver
def test_no_reply_takes_a_program_past_its_memory(build_dir, tmp_path):
    remote = ThroughOutboard(build_dir, False, tmp_path)
    remote.test_driver = build_dir / "tests/session/liblying_driver.so"
    with remote:
        done = remote.run(build_dir / "tests/session/lied_to")
    assert done.stdout == "allocation 2, attribute 1010101, then 0; 0 nodes\n"
    assert "beyond this process's addresses" in done.stderr
    assert "sent a malformed reply" in done.stderr


def test_a_posted_calls_failure_reaches_its_own_thread(build_dir, tmp_path):
    remote = ThroughOutboard(build_dir, False, tmp_path)
    remote.test_driver = build_dir / "tests/session/liblying_driver.so"
    with remote:
        done = remote.run(build_dir / "tests/session/failed_post")
    assert done.stdout == "other 1 0, poster 1 0, poster 1 0, other 0 0, "
    assert done.stderr.count("cuMemsetD8Async failed on the server") == 2


@needs_test_driver
def test_a_newer_driver_is_reported_as_the_version_that_was_built(build_dir, tmp_path):
    with ThroughOutboard(build_dir, False, tmp_path, {"OUTBOARD_TEST_DRIVER_VERSION": "13020"}) as remote:
        assert remote.check(build_dir / "tests/contract/contract", "claim_no_more_than_the_header") == "ok\n"
