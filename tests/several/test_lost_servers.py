"""Keys, mistakes in the list, and servers that fail."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from launchers import PATIENCE_SECONDS, clean_environment, reserve_port, run_to_end

DEVICE_UNAVAILABLE = 46


def run(pair, *arguments, **env):
    return run_to_end([pair.outboard, "run", *arguments], clean_environment() | env)


def key_of(member):
    return (member.folder / "key").read_text().strip()


def test_keys_and_servers_can_come_from_the_environment(pair, contract):
    servers = pair.address.replace(",", " , ")
    files = {"OUTBOARD_KEY_FILE": "~/server0/key,~/server1/key", "HOME": str(pair.folder)}
    for keys in ({"OUTBOARD_KEY": ", ".join(map(key_of, pair.members))}, files):
        done = run(pair, contract, "list_devices", OUTBOARD_SERVER=servers, **keys)
        assert (len(done.stdout.split()), done.stderr) == (4, "")


def test_one_key_serves_all_that_have_it(pair, contract):
    first = pair.members[0]
    twice = run(
        pair, "--server", f"{first.address},{first.address}", contract, "list_devices", OUTBOARD_KEY=key_of(first)
    )
    assert (len(twice.stdout.split()), twice.stderr) == (4, "")
    wrong = run(pair, "--server", pair.address, "true", OUTBOARD_KEY=key_of(first))
    assert wrong.returncode == 1
    assert pair.members[1].address in wrong.stderr and first.address not in wrong.stderr


def test_mistakes_are_named(pair, request):
    first, key = pair.members[0].address, key_of(pair.members[0])
    reservation = reserve_port()
    request.addfinalizer(reservation.close)
    closed = f"127.0.0.1:{reservation.getsockname()[1]}"
    for arguments, keys, status, phrase in [
        ([f"{first},"], key, 2, "entry 2 of --server"),
        ([f"{first},127.0.0.1:70000"], key, 2, "entry 2 of --server"),
        ([",".join([first] * 5)], key, 2, "at most 4"),
        ([pair.address], ",".join([key] * 3), 2, "3 keys for 2 servers"),
        ([pair.address], f"{key},nonsense", 2, "entry 2 of OUTBOARD_KEY"),
        ([pair.address, "--paths", first], key, 2, "--paths"),
        ([f"{first},{closed}"], key, 1, closed),
    ]:
        done = run(pair, "--server", *arguments, "true", OUTBOARD_KEY=keys)
        assert (done.returncode, done.stderr.count("\n")) == (status, 1), done.stderr
        assert phrase in done.stderr and key not in done.stderr


def test_the_shim_takes_a_list_without_outboard_run(pair, contract, build_dir):
    env = {"LD_LIBRARY_PATH": str(build_dir / "lib/outboard"), "OUTBOARD_SERVER": pair.address}
    done = run_to_end([contract, "list_devices"], clean_environment() | env | {"OUTBOARD_KEY_FILE": pair.keys})
    assert (len(done.stdout.split()), done.stderr) == (4, "")


@pytest.fixture
def hold_a_copy(contract):
    """Starts a program whose second server is waiting for its first."""
    started = []

    def start(pair):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = pair.command(contract, "hold_a_copy_between_servers")
        started.append(subprocess.Popen(command, env=clean_environment(), text=True, **pipes))
        assert started[-1].stdout.readline() == "waiting\n", started[-1].communicate(timeout=PATIENCE_SECONDS)
        return started[-1]

    yield start
    for program in started:
        program.kill()
        program.communicate()


def test_a_lost_server_is_named_and_the_other_goes_on(serve, hold_a_copy):
    pair = serve({}, {}, real=False)
    program = hold_a_copy(pair)
    lost, other = pair.members
    tasks = Path(f"/proc/{lost.server.pid}/task").iterdir()
    for pid in [pid for task in tasks for pid in (task / "children").read_text().split()]:
        if Path(f"/proc/{pid}/comm").read_text() == "outboard-worker\n":
            os.kill(int(pid), signal.SIGKILL)
    stdout, stderr = program.communicate("\n", PATIENCE_SECONDS)
    assert stdout == f"{DEVICE_UNAVAILABLE} {DEVICE_UNAVAILABLE}\nok\n", stderr
    assert f"lost the server at {lost.address}" in stderr
    assert f"work on {other.address} was waiting for work on {lost.address}" in stderr


@pytest.mark.parametrize("cut", [0, 1])
def test_a_copy_survives_a_cut_of_either_link(serve, hold_a_copy, build_dir, cut):
    pair = serve({}, {}, real=False)
    addresses = pair.address.split(",")
    with subprocess.Popen(
        [build_dir / "bin/slow_link", "0", addresses[cut].split(":")[1], "0"], stdout=subprocess.PIPE
    ) as relay:
        try:
            addresses[cut] = f"127.0.0.1:{int(relay.stdout.readline())}"
            pair.address = ",".join(addresses)
            program = hold_a_copy(pair)
            relay.send_signal(signal.SIGUSR1)
            assert f"the connection to {addresses[cut]} dropped" in program.stderr.readline()
            stdout, stderr = program.communicate("\n", PATIENCE_SECONDS)
        finally:
            relay.kill()
    assert stdout == "0 0\nok\n", stderr


def test_memory_that_a_driver_places_outside_its_window_is_still_its_servers(serve, contract):
    """A worker plugs the gaps outside its window once, and one opens again whenever an older mapping goes."""
    pair = serve(*({"OUTBOARD_TEST_PLACE_AT": str(tebibytes << 40)} for tebibytes in (48, 49)), real=False)
    pair.check(contract, "servers_copy_in_stream_order")
