"""What the contracts on pools, virtual memory and sharing cannot check by themselves."""

import subprocess
import time
from pathlib import Path

import pytest
from launchers import clean_environment

NOT_ALLOWED_HERE = 77


@pytest.mark.parametrize("name", ["describe_pool_memory", "describe_virtual_memory", "describe_imported_memory"])
def test_memory_looks_the_same_through_outboard(direct, remote, contract, name):
    assert remote.check(contract, name).splitlines() == direct.check(contract, name).splitlines()


def test_using_and_freeing_such_memory_makes_no_round_trip(remote, extra_round_trips):
    assert extra_round_trips(remote, "steps_in_pooled_and_mapped_memory") <= 2


def test_a_descriptor_is_taken_with_pidfd_getfd(each_way, contract):
    done = each_way.run(contract, "a_descriptor_is_taken_with_pidfd_getfd")
    if done.returncode == NOT_ALLOWED_HERE:
        pytest.skip("this kernel or container does not allow pidfd_getfd")
    assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr


def test_closing_the_last_copy_of_a_descriptor_closes_the_workers(remote, contract, on_gpu):
    if on_gpu:
        pytest.skip("tells the test driver's descriptors by their name")

    def held_by_workers():
        server = remote.server.pid
        workers = Path(f"/proc/{server}/task/{server}/children").read_text().split()
        files = [file.resolve() for worker in workers for file in Path(f"/proc/{worker}/fd").iterdir()]
        return sum("test-driver-physical" in file.name for file in files)

    command = remote.command(contract, "close_a_descriptor_on_request")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=clean_environment(), text=True, bufsize=1, **pipes) as program:
        assert program.stdout.readline() == "waiting\n"
        deadline = time.monotonic() + 20
        while held_by_workers() > 1 and time.monotonic() < deadline:  # Headroom is made of the same.
            time.sleep(0.01)
        assert held_by_workers() == 1
        program.stdin.write("\n")
        assert program.stdout.readline() == "waiting\n"
        deadline = time.monotonic() + 20
        while held_by_workers() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert held_by_workers() == 0
        assert program.communicate("\n")[0] == "ok\n"
