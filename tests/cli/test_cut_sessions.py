"""Sessions whose clients are away: how long they are kept, and how they make way for others."""

import atexit
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from cli_rig import wait_until
from launchers import reserve_port
from shared_server import GIB, MIB, OUT_OF_MEMORY, UNAVAILABLE, Lab, Puppet
from test_resume import start_relay

SHARE = "call('cuIpcGetMemHandle', ctypes.create_string_buffer(64), alloc(MIB))"  # which rules parking out
WAITING = "outboard: waiting for memory that another session is giving up\n"

# A session parks, or may be ended for another, after a quarter of the grace.
BRISK = ("--grace", "4", "--keep-parked", "1h")


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Traveller:
    """A program with data on the GPU, behind a relay of its own."""

    def __init__(self, lab: Lab, size: int, key: str = "owner", *, can_park: bool = True) -> None:
        reservation = reserve_port()  # or another test's server might answer there during a cut
        atexit.register(reservation.close)
        self.lab, self.port = lab, reservation.getsockname()[1]
        self.relay = start_relay(lab, lab.server, self.port)
        wait_until(lambda: is_listening(self.port))
        self.ask = lab.puppet(key, env={"OUTBOARD_SERVER": f"127.0.0.1:{self.port}"})
        self.number = lab.sessions()[-1]["session"]
        self.address = self.ask(f"alloc({size})")
        assert self.ask(f"fill({self.address}, MIB, 1234)") is None
        assert can_park or self.ask(SHARE) is None

    def session(self) -> dict | None:
        return next((each for each in self.lab.sessions() if each["session"] == self.number), None)

    def leave(self) -> None:
        self.relay.kill()
        self.relay.wait()
        wait_until(lambda: self.session()["cut"])

    def come_back(self) -> None:
        """Starts to read its data; `ask.answer()` is what it found."""
        self.relay = start_relay(self.lab, self.lab.server, self.port)
        self.ask.ask(f"read({self.address})")

    def has_its_data(self) -> bool:
        self.come_back()
        return self.ask.answer() == 1234

    def has_said(self, phrase: str) -> bool:
        return phrase in self.ask.errors.read_text()


@pytest.fixture
def crowded(lab: Lab) -> Lab:
    """Its GPU has 8 GiB for all sessions together. The machine need not have the memory to park them."""
    lab.driver = lab.build_dir / "tests/cli/crowded/libcli_crowded_driver.so"
    return lab


def fill_gpu(lab: Lab, leaving: int) -> Puppet:
    filler = lab.puppet()
    assert isinstance(filler(f"alloc(info()[0] - {leaving})"), int)
    return filler


def test_by_default_a_cut_session_parks_for_one_who_needs_its_memory_and_loses_nothing(crowded: Lab) -> None:
    crowded.open()
    away = Traveller(crowded, 256 * MIB)
    needy = fill_gpu(crowded, leaving=128 * MIB)
    away.leave()
    assert needy("alloc(GIB)") == OUT_OF_MEMORY and not away.session()["parked"], "parking would not have been enough"
    assert isinstance(needy("alloc(300 * MIB)"), int)
    assert needy.errors.read_text() == WAITING and away.session()["parked"]
    away.come_back()
    wait_until(lambda: away.has_said("Waiting for room"))
    needy.end()
    assert away.ask.answer() == 1234


def test_a_cut_session_parks_unasked_and_an_idle_one_does_not(lab: Lab) -> None:
    lab.open("--grace", "8")
    away, idle = Traveller(lab, 4 * MIB), Traveller(lab, 4 * MIB)
    away.leave()
    wait_until(lambda: lab.logged("session 1 is parked"))
    assert not idle.session()["parked"] and away.has_its_data()


def test_one_that_cannot_park_is_ended_only_for_a_need_that_it_can_meet_and_is_told_why(crowded: Lab) -> None:
    crowded.open("--grace", "1h")
    small, large = (Traveller(crowded, size * MIB, can_park=False) for size in (100, 1000))
    needy = fill_gpu(crowded, leaving=0)
    assert needy("alloc(500 * MIB)") == OUT_OF_MEMORY, "nobody is cut"
    small.leave()
    before = time.monotonic()
    large.leave()
    assert needy("alloc(4 * GIB)") == OUT_OF_MEMORY
    assert isinstance(needy("alloc(900 * MIB)"), int)
    assert time.monotonic() - before >= 15, "a short cut must cost nobody their session"
    assert small.has_its_data() and not large.has_its_data()
    assert large.has_said("it was cut off and could not park, and another session needed its GPU memory")


def test_one_that_comes_back_in_time_keeps_its_memory(crowded: Lab) -> None:
    crowded.open()
    away = Traveller(crowded, GIB, can_park=False)
    needy = fill_gpu(crowded, leaving=0)
    away.leave()
    needy.ask("alloc(500 * MIB)")
    wait_until(lambda: needy.errors.read_text() == WAITING)
    assert away.has_its_data() and needy.answer() == OUT_OF_MEMORY


def test_a_session_that_wakes_takes_room_from_one_that_is_away(crowded: Lab) -> None:
    crowded.open("--grace", "12", "--keep-parked", "1h")
    sleeper = Traveller(crowded, 256 * MIB)
    sleeper.leave()
    wait_until(lambda: sleeper.session()["parked"])
    squatter = Traveller(crowded, 8 * GIB - 64 * MIB, can_park=False)
    squatter.leave()
    assert sleeper.has_its_data()
    assert not squatter.has_its_data() and squatter.has_said("another session needed its GPU memory")


def test_no_session_takes_the_memory_that_another_is_being_restored_into(crowded: Lab) -> None:
    crowded.open(*BRISK)
    sleeper = Traveller(crowded, 256 * MIB)
    rival = fill_gpu(crowded, leaving=GIB)
    sleeper.leave()
    wait_until(lambda: sleeper.session()["parked"])
    crowded.set_figure("restoring", 0)
    sleeper.come_back()
    wait_until(lambda: crowded.logged("restoring"))
    rival.ask("alloc(GIB + 200 * MIB)")
    time.sleep(0.3)
    crowded.set_figure("restoring", 1)
    assert (sleeper.ask.answer(), rival.answer()) == (1234, OUT_OF_MEMORY)


def test_a_parked_cut_session_leaves_its_keys_memory_to_others_and_waits_for_it(lab: Lab) -> None:
    lab.add_key("ada", "--memory", "1GiB")
    lab.open()
    away = Traveller(lab, 100 * MIB, "ada")
    away.leave()
    second = lab.puppet("ada")  # the limit has no room for two contexts
    assert away.session()["parked"] and second("hold(plain, 400 * MIB)") is None
    away.come_back()
    wait_until(lambda: away.has_said("its key's share of GPU memory has filled up"))
    second.end()
    assert away.ask.answer() == 1234


def test_one_that_cannot_park_does_not_lock_its_key_out_of_gpu_memory(lab: Lab) -> None:
    lab.add_key("ada", "--memory", "1GiB")
    lab.open("--grace", "12")
    away = Traveller(lab, 4 * MIB, "ada", can_park=False)
    away.leave()
    assert lab.puppet("ada")("hold(plain, 400 * MIB)") is None
    assert not away.has_its_data() and away.has_said("needed the key's GPU memory")


def test_a_cut_session_does_not_lock_its_key_out_of_host_memory(lab: Lab) -> None:
    lab.add_key("ada", "--host-memory", "1GiB")
    lab.open(*BRISK)
    away = Traveller(lab, 4 * MIB, "ada")
    away.leave()
    wait_until(lambda: away.session()["parked"])
    assert away.session()["host_memory_bytes"] > 500 * MIB
    assert lab.puppet("ada")("hold(host_mapped, 600 * MIB)") is None
    assert not away.has_its_data() and away.has_said("needed the key's host memory")


def test_a_cut_session_yields_its_place_and_waits_for_one(lab: Lab) -> None:
    lab.add_key("ada", "--sessions", "1")
    lab.open()
    away = Traveller(lab, 4 * MIB, "ada", can_park=False)
    away.leave()
    second = lab.puppet("ada")
    away.come_back()
    wait_until(lambda: away.has_said("Waiting for another program to end"))
    assert "waiting for a place" in lab.cli("status").stdout
    second.end()
    assert away.ask.answer() == 1234
    assert lab.puppet("ada", starts=False)("start()") is not None, "it has the place again"


def test_park_after_never_covers_cut_sessions_too(lab: Lab) -> None:
    lab.open("--park-after", "never", "--grace", "2")
    away = Traveller(lab, 4 * MIB)
    away.leave()
    wait_until(lambda: lab.logged("session 1 of owner ended"))
    assert not lab.logged("is parked")


def test_stopped_programs_are_kept_or_told_why_not(crowded: Lab) -> None:
    """As by Ctrl-Z or a debugger: the connections stay open."""
    crowded.open("--grace", "12", "--keep-parked", "1h")
    kept, ended = Traveller(crowded, 4 * MIB), Traveller(crowded, GIB, can_park=False)
    needy = fill_gpu(crowded, leaving=0)
    pids = [each.ask("__import__('os').getpid()") for each in (kept, ended)]
    assert len(kept.ask("nvml_view()")) == 1
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: kept.session()["cut"] and ended.session()["cut"])
    assert isinstance(needy("alloc(500 * MIB)"), int)
    wait_until(lambda: kept.session()["parked"])
    needy.end()
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    assert (kept.ask(f"read({kept.address})"), len(kept.ask("nvml_view()"))) == (1234, 1)
    assert ended.ask(f"read({ended.address})") == UNAVAILABLE and ended.has_said("another session needed")


def test_a_day_is_the_default_at_both_ends(lab: Lab, plain_build: Path) -> None:
    """The clocks of the server and the client both jump, as those of some virtual machines do over a suspend."""
    if lab.build_dir != plain_build:
        pytest.skip("a sanitizer's library must come first")
    lab.environment |= {"LD_PRELOAD": str(lab.build_dir / "tests/cli/libcli_late_clock.so")}
    lab.environment |= {"OUTBOARD_TEST_GPU_FIGURES": str(lab.figures)}
    (lab.figures / "clock").write_bytes(bytes(8))
    lab.open()
    travellers = [Traveller(lab, 4 * MIB, can_park=can_park) for can_park in (True, False, True)]
    for each in travellers:
        each.leave()
        wait_until(lambda each=each: each.has_said("dropped"))

    def let_pass(hours: float) -> None:
        with (lab.figures / "clock").open("r+b") as clock:
            clock.write(int(hours * 3600).to_bytes(8, "little"))

    let_pass(23.9)
    wait_until(lambda: lab.logged("is parked") == 2 and lab.logged("stays on the GPU"))
    assert travellers[0].has_its_data() and travellers[1].has_its_data()
    let_pass(24.1)
    wait_until(lambda: lab.logged("session 3 of owner ended after 24h: its connection did not come back in time"))
    assert not travellers[2].has_its_data() and travellers[2].has_said("did not come back in time")


def free_on_gpu() -> int:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query, text=True)) * MIB


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_on_a_gpu_one_cut_session_parks_and_another_is_ended_for_a_third(any_lab: Lab) -> None:
    any_lab.open()
    parker, sharer = Traveller(any_lab, 2 * GIB), Traveller(any_lab, 4 * GIB, can_park=False)
    needy = fill_gpu(any_lab, leaving=256 * MIB)
    parker.leave()
    got = needy("alloc(2 * GIB)")
    print(got, free_on_gpu() >> 20, any_lab.sessions(), needy.errors.read_text())
    assert isinstance(got, int) and parker.session()["parked"]
    sharer.leave()
    got = needy("alloc(4 * GIB)")
    print(got, free_on_gpu() >> 20, any_lab.sessions())
    assert isinstance(got, int) and not sharer.has_its_data() and sharer.has_said("needed its GPU memory")
    needy.end()
    assert parker.has_its_data(), parker.ask.errors.read_text()


PARKING = ["asynchronous", "mapped_and_released", "exportable", "exportable_pool", "compressible", "array", "mipmaps"]
PARKING += ["graph", "heap", "pinned_and_mapped", "interprocess_event", "green_context"]
STAYING = ["managed", "host_mapped", "host_pool", "default_host_pool"]


@pytest.mark.parametrize("way", PARKING + STAYING)
def test_whatever_a_cut_session_holds_parking_never_loses_it(any_lab: Lab, on_gpu: bool, way: str) -> None:
    """Each way either parks or is known not to: a checkpoint that the driver refuses may be the end of a session."""
    if way == "default_host_pool" and not on_gpu:
        pytest.skip("the test driver has no default pool on the host")
    any_lab.open("--grace", "1h", "--park-after", "1" if on_gpu else "0.2")
    puppet = any_lab.puppet()
    address = puppet("alloc(MIB)")
    assert puppet(f"hold({way}, 64 * MIB), fill({address}, MIB, 1234)") == [None, None]
    times = any_lab.logged("is parked")
    wait_until(
        lambda: any_lab.logged("is parked") > times or any_lab.logged("stays") or any_lab.logged("ended"), seconds=60
    )
    assert [puppet(f"read({address})"), puppet("give_back()")] == [1234, None], puppet.errors.read_text()
    assert bool(any_lab.logged("stays")) == (way in STAYING)
