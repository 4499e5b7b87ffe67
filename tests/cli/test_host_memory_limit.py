"""A key's limit on the server's host memory, and whom the kernel kills when there is none left."""

import os
import shutil
from pathlib import Path

import pytest
from cli_rig import wait_until
from shared_server import GIB, MIB, OUT_OF_MEMORY, UNAVAILABLE, Lab
from test_keys import write_list
from test_store_server import Client, store_process

# How much of the server's memory each takes for a byte.
WAYS = {"managed": 1, "pinned_and_mapped": 1, "host_mapped": 1, "host_pool": 1}
ONLY_ON_A_GPU = {"default_host_pool": 1}


def used(lab: Lab) -> int:
    return lab.status("ada")["keys"][0]["host_memory_bytes"]


def test_every_way_to_take_host_memory_counts_is_refused_and_is_given_back(any_lab: Lab, on_gpu: bool) -> None:
    any_lab.add_key("ada", "--memory", "3GiB", "--host-memory", "2GiB")
    any_lab.open()
    puppet = any_lab.puppet("ada")
    for way, cost in (WAYS | (ONLY_ON_A_GPU if on_gpu else {})).items():
        too_much, plenty = (int(gib * GIB / cost) & -(32 * MIB) for gib in (2.25, 1))
        assert puppet(f"hold({way}, {too_much})") == OUT_OF_MEMORY, way
        assert puppet(f"hold({way}, {plenty})") is None, (way, used(any_lab))
        assert plenty * cost <= used(any_lab) <= 2 * GIB, way
        assert puppet("hold(host_mapped, 1152 * MIB)") == OUT_OF_MEMORY, way
        assert puppet("give_back()") is None, way
        assert puppet("hold(host_mapped, 1152 * MIB)") is puppet("give_back()") is None, (way, used(any_lab))
    assert puppet.errors.read_text().count("the key ada may hold 2 GiB of the server's host memory") == 1


def test_managed_memory_counts_against_the_limit_on_gpu_memory_too(any_lab: Lab) -> None:
    any_lab.add_key("ada", "--memory", "2GiB", "--host-memory", "8GiB")
    any_lab.open()
    puppet = any_lab.puppet("ada")
    assert puppet("hold(managed, GIB)") is None
    assert puppet("hold(plain, GIB + MIB)") == puppet("hold(managed, GIB + MIB)") == OUT_OF_MEMORY
    assert puppet("give_back()") is puppet("hold(plain, GIB + MIB)") is None


def test_sessions_share_the_limit_which_follows_the_list(lab: Lab) -> None:
    lab.add_key("ada", "--host-memory", "1GiB")
    lab.open()
    first, second = lab.puppet("ada"), lab.puppet("ada")
    assert first("hold(host_mapped, 600 * MIB)") is None
    assert second("hold(host_mapped, 600 * MIB)") == OUT_OF_MEMORY
    assert lab.puppet()("hold(host_mapped, 2 * GIB)") is None
    write_list(lab, lab.key_list.read_text().replace("1 GiB", "unlimited"))
    assert lab.status("ada")["keys"][0]["host_memory_limit_bytes"] is None
    assert second("hold(host_mapped, 600 * MIB)") is None


def test_by_default_a_key_has_a_share_of_the_machine_and_the_owner_all(lab: Lab) -> None:
    lab.add_key("ada", "--memory", "1GiB")
    lab.open()
    owners, adas = (key["host_memory_limit_bytes"] for key in lab.status()["keys"])
    assert owners is None and 0 < adas <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 4
    assert lab.puppet("ada")(f"hold(managed, {adas + MIB})") == OUT_OF_MEMORY


def test_a_session_does_not_park_past_the_limit(lab: Lab) -> None:
    lab.add_key("ada", "--host-memory", "1GiB")
    lab.open("--park-after", "0.1")
    puppet = lab.puppet("ada")
    assert puppet("hold(plain, GIB)") is None
    wait_until(lambda: lab.logged("stays on the GPU: its key has too little host memory left"))
    times = lab.logged("is parked")
    assert puppet("give_back()") is None
    wait_until(lambda: lab.logged("is parked") > times and used(lab) > 500 * MIB)


def test_memory_that_no_call_asks_for_counts_too_and_has_a_bound(lab: Lab) -> None:
    """The test driver's GPU memory is such memory, once it is written."""
    lab.add_key("ada", "--host-memory", "200MiB")
    lab.open()
    puppet = lab.puppet("ada")
    assert puppet("fill(alloc(256 * MIB), 256 * MIB, 1)") is None
    assert used(lab) > 256 * MIB
    assert puppet("hold(managed, MIB)") == lab.puppet("ada", starts=False)("start()") == OUT_OF_MEMORY
    puppet("fill(alloc(1200 * MIB), 1200 * MIB, 1)")
    wait_until(lambda: lab.logged("session 1 of ada ended"))
    assert puppet("info()") == UNAVAILABLE and "far more of the server's host memory" in puppet.errors.read_text()


@pytest.mark.parametrize("privileges", ["all", "none"])
def test_the_kernel_would_kill_a_worker_before_a_full_store_or_the_supervisor(lab: Lab, privileges: str) -> None:
    drops = privileges == "none" and os.geteuid() == 0 and shutil.which("setpriv")
    served = lab.server = lab.serve(prefix=["setpriv", "--bounding-set=-sys_resource"] if drops else [])
    puppet, client = lab.puppet(), Client(lab)
    assert len(puppet("nvml_view()")) == 1 and client("put a 5 600") > 0

    def adjustment(pid: int) -> int:
        return int(Path(f"/proc/{pid}/oom_score_adj").read_text())

    own, (store,) = adjustment(served.process.pid), store_process(served)
    assert adjustment(store) == own and len(served.workers()) == 2
    assert all(adjustment(worker) > min(own + 500, 999) for worker in served.workers())


def test_the_service_outlives_a_worker_that_the_kernel_kills() -> None:
    unit = Path(__file__).parents[2] / "packaging/debian/outboard.service"
    assert "OOMPolicy=continue" in unit.read_text().splitlines()
