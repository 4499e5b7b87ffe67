"""CUDA tensors and the store: copied inside the server where that can be, and through host memory otherwise."""

import contextlib
import re
import subprocess

import pytest
from launchers import ThroughOutboard, clean_environment, run_to_end

MIB = 40  # more than the shared memory between the store and a worker


@pytest.fixture
def program(build_dir):
    return build_dir / "tests/store/store_cuda"


def reaching(server):
    return {"OUTBOARD_STORE": server.address, "OUTBOARD_KEY_FILE": str(server.folder / "key")}


@contextlib.contextmanager
def slow_link(server, round_trip_us, *mbit_per_s):
    """Yields the address of a relay to the server, and a list that holds the bytes it carried once it has ended."""
    port = server.address.rpartition(":")[2]
    command = [server.build_dir / "bin/slow_link", "0", port, str(round_trip_us), *map(str, mbit_per_s)]
    carried = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as relay:
        try:
            yield f"127.0.0.1:{int(relay.stdout.readline())}", carried
        finally:
            relay.terminate()
            carried += map(int, re.findall(r"\d+", relay.stdout.read()))


def second_server(first):
    (first.folder / "second").mkdir()
    (first.folder / "second/key").symlink_to(first.folder / "key")
    return ThroughOutboard(first.build_dir, first.on_gpu, first.folder / "second")


def run_through(remote, address, *command):
    options = ["--server", address, "--key-file", remote.folder / "key", "--report", remote.folder / "report.json"]
    done = run_to_end([remote.outboard, "run", *options, "--", *command], clean_environment())
    assert done.returncode == 0, done.stdout + done.stderr + remote.server_log()
    return done.stdout


def test_no_payload_crosses_the_link(remote, direct, program):
    direct.check(program, "fill", str(MIB), env=reaching(remote))
    with slow_link(remote, 0) as (address, carried):
        run_through(remote, address, program, "check", str(MIB))
    assert 0 < sum(carried) < 1 << 20


def test_a_native_driver_goes_through_host_memory(remote, direct, program):
    for step in "fill", "check":
        direct.check(program, step, "2", env=reaching(remote))


def test_several_stores_go_through_host_memory(remote, direct, program):
    with second_server(remote) as second:
        both = reaching(remote) | {"OUTBOARD_STORE": f"{second.address},{remote.address}"}
        direct.check(program, "fill", "2", env=both)
        remote.check(program, "check", "2", env=both)


def test_a_store_on_another_machine_goes_through_host_memory(remote, direct, program, tmp_path):
    """A network namespace stands for that machine: the worker cannot reach the store's side channel in it."""
    apart = ["unshare", "--map-root-user", "--net"]
    if run_to_end([*apart, "true"], None).returncode != 0:
        pytest.skip("needs user namespaces")
    elsewhere = reaching(remote) | {"OUTBOARD_STORE": f"unix://{tmp_path}/s"}
    command = [*apart, remote.outboard, "serve", "--listen", elsewhere["OUTBOARD_STORE"], "--driver", "none"]
    with subprocess.Popen(command, env=clean_environment() | elsewhere, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            direct.check(program, "fill", "2", env=elsewhere)
            remote.check(program, "check", "2", env=elsewhere)
        finally:
            server.terminate()


def test_with_several_gpu_servers_the_stores_own_is_still_direct(remote, direct, program):
    direct.check(program, "fill", "8", env=reaching(remote))
    with second_server(remote) as second, slow_link(remote, 0) as (address, carried):
        run_through(remote, f"{address},{second.address}", "env", f"OUTBOARD_STORE={address}", program, "load", "8")
    assert 0 < sum(carried) < 1 << 20


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_2_gib_reach_the_gpu_in_under_a_second_over_100_mbit(remote, direct, program):
    direct.check(program, "fill", "2048", env=reaching(remote))
    with slow_link(remote, 10_000, 100) as (address, carried):
        output = run_through(remote, address, program, "load", "2048")
    print(output, "bytes on the link:", carried)
    assert float(output.split()[1]) < 1
