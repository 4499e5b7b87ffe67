"""Memory that a worker holds ahead of its program's allocations."""

import pytest
from cli_rig import wait_until
from shared_server import GIB, MIB, OUT_OF_MEMORY

CREATE = "make('cuMemCreate', {}, struct.pack('<4i16x', 1, 0, DEVICE, 0), 0)"


def test_headroom_goes_back_by_itself(lab):
    lab.open()
    puppet = lab.puppet()
    assert puppet("info()[0] > 0")
    (before,) = lab.sessions()
    assert len(puppet(f"[{CREATE.format(20 * MIB)} for _ in range(20)]")) == 20
    wait_until(lambda: lab.sessions()[0]["memory_bytes"] == before["memory_bytes"] + 400 * MIB, seconds=30)


@pytest.mark.parametrize(
    ("make", "free"), [(CREATE, "cuMemRelease"), ("alloc({})", "cuMemFree_v2")], ids=["headroom", "spares"]
)
def test_what_is_held_ahead_keeps_to_the_limit_and_goes_to_a_session_that_lacks_it(lab, make, free):
    lab.add_key("ada", "--memory", "8GiB")
    lab.open()
    busy, needy = lab.puppet("ada"), lab.puppet("ada")
    assert len(busy(f"[{make.format(20 * MIB)} for _ in range(20)]")) == 20
    room = busy("info()[0]")
    # Each use keeps it from going back by itself.
    busy.ask(f"[(call('{free}', {make.format(20 * MIB)}), __import__('time').sleep(0.5)) for _ in range(20)] and 0")
    assert room > 6 * GIB
    assert isinstance(needy(f"alloc({room - 32 * MIB})"), int)
    assert needy("alloc(64 * MIB)") == OUT_OF_MEMORY
    assert sum(session["memory_bytes"] for session in lab.sessions()) <= 8 * GIB
    assert needy.errors.read_text() == ""
