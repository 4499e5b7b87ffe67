"""Peers and CUDA_VISIBLE_DEVICES, on a test driver with four devices or on the GPUs that there are."""

import uuid

import pytest
from launchers import ThroughOutboard

FOUR = {"OUTBOARD_TEST_DEVICES": "4"}
NO_DEVICE = "100"


def listed(launcher, contract, **env):
    """The devices' names, or the error of cuInit."""
    result, *devices, _ = launcher.check(contract, "list_devices", env=FOUR | env).split()
    return [f"GPU-{uuid.UUID(device)}" for device in devices] if result == "0" else result


@pytest.fixture
def installed(direct, contract):
    return listed(direct, contract)


@pytest.fixture
def serve(build_dir, on_gpu, tmp_path):
    return lambda **env: ThroughOutboard(build_dir, on_gpu, tmp_path, FOUR | env)


@pytest.fixture
def _needs_peers(installed):
    if len(installed) < 2:
        pytest.skip("needs two GPUs")


@pytest.mark.usefixtures("_needs_peers")
@pytest.mark.parametrize(
    "name", ["peers_reach_each_other", "peers_are_given_access_to_a_pool", "steps_round_a_ring_of_devices"]
)
def test_peers(direct, serve, contract, name):
    assert direct.check(contract, name, env=FOUR) == "ok\n"
    with serve() as remote:
        assert remote.check(contract, name) == "ok\n"


@pytest.mark.usefixtures("_needs_peers")
def test_copies_between_peers_make_no_round_trip(serve, extra_round_trips):
    with serve() as remote:
        assert extra_round_trips(remote, "steps_round_a_ring_of_devices") <= 2


def test_a_server_that_shows_all_its_devices_changes_nothing(direct, serve, contract, installed):
    first, last = installed[0], installed[-1]
    values = ["", "0", " 0", "0,", "0,0", "1,0", "0,-1,1", "0gpu", "x", "99", first, last[:12], f"{last},{first}"]
    with serve(CUDA_VISIBLE_DEVICES=",".join(map(str, range(len(installed))))) as remote:
        got = {value: listed(remote, contract, CUDA_VISIBLE_DEVICES=value) for value in values}
    assert got == {value: listed(direct, contract, CUDA_VISIBLE_DEVICES=value) for value in values}


@pytest.mark.parametrize("servers", ["3,1", "{3},{1:.12}", "3,1,9,0", "3,1,-1,2"])
def test_the_client_can_only_narrow_the_servers_devices(serve, contract, installed, servers):
    if len(installed) < 4:
        pytest.skip("needs four GPUs")
    wanted = {
        "0": [3],
        "1": [1],
        "1,0": [1, 3],
        "0,2,1": [3],
        "2": [],
        "3": [],
        "": [],
        "{1}": [1],
        "{3:.12},{1}": [3, 1],
        "{0}": [],
        "{1},{2},{3}": [1],
        "GPU-3": [],  # begins the name of both
    }
    with serve(CUDA_VISIBLE_DEVICES=servers.format(*installed)) as remote:
        assert listed(remote, contract) == [installed[3], installed[1]]
        got = {value: listed(remote, contract, CUDA_VISIBLE_DEVICES=value.format(*installed)) for value in wanted}
    assert got == {value: [installed[i] for i in slots] or NO_DEVICE for value, slots in wanted.items()}
