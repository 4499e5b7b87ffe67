"""Many sessions, many calls and many handles.
`make test-load` runs the full sizes; docs/internals/stress-tests.md has the figures."""

import time

import pytest
from cli_rig import wait_until
from launchers import ThroughOutboard
from load_rig import IS_FULL, Subject, await_idle, full_only, monitor, usage, workers

PARTS = 10  # of a long run
WARM_UP_CALLS = 500_000  # go once round the command ring, and use every slot for a module's pieces
USUAL = {
    "streams": 300,
    "events": 30_000,
    "modules": 1_000,
    "graphs": 3_000,
    "allocations": 5_000,
    "pool_allocations": 5_000,
    "pinned_allocations": 5_000,
    "managed_allocations": 300,
    "threads": 300,
}


def assert_flat(histories, slack_kib):
    """A leak raises even the least that a process holds; buffers that come and go do not. The spare worker's
    channel is one descriptor."""
    for name, history in histories.items():
        print(f"\n{name}: {history[0]} after the first tenth; {history[-1]} at the end", end="")
    for name, history in histories.items():
        for field, slack in {"kib": slack_kib, "descriptors": 1, "threads": 0, "mappings": 8}.items():
            values = [getattr(each, field) for each in history]
            assert min(values[-3:]) <= max(values[:2]) + slack, f"the {name}'s {field} grew: {values}"


def test_sessions_at_once(remote, on_gpu):
    count = 16 if on_gpu or not IS_FULL else 256
    with Subject(remote, "sessions_at_once") as subject:
        await_idle(remote)
        idle, start = usage(remote.server.pid), time.monotonic()
        subject.go_on(count)
        took = time.monotonic() - start
        held = [usage(worker).kib for worker in workers(remote)]
        assert len(held) == count, remote.server_log()
        print(f"\n{count} sessions began in {took:.1f} s; the largest worker holds {max(held)} KiB")
        print(f"the supervisor grew by {usage(remote.server.pid) - idle}")
    await_idle(remote)
    accounting = 1  # made by the key's first session
    wait_until(lambda: usage(remote.server.pid).descriptors == idle.descriptors + accounting)


@pytest.mark.usefixtures("test_driver_only")
def test_sessions_in_turn(remote):
    count = 10_000 if IS_FULL else 50
    with Subject(remote, "sessions_in_turn") as subject:
        pids = {"supervisor": remote.server.pid, "monitor": monitor(remote.folder / "key")}
        histories = {name: [] for name in pids}
        for _ in range(PARTS):
            subject.go_on(count // PARTS)
            wait_until(lambda: not workers(remote) and usage(pids["monitor"]).threads == 1)
            for name, pid in pids.items():
                histories[name].append(usage(pid))
    assert remote.server_log().count(" ended after ") == count
    assert_flat(histories, slack_kib=64)


@pytest.mark.usefixtures("test_driver_only")
def test_calls_in_one_session(remote):
    count = 100_000_000 if IS_FULL else 1_000_000
    with Subject(remote, "many_calls") as subject:
        subject.go_on(WARM_UP_CALLS)
        (worker,) = workers(remote)
        pids = {"client": subject.pid, "worker": worker, "supervisor": remote.server.pid}
        histories = {name: [] for name in pids}
        for _ in range(PARTS):
            subject.go_on(count // PARTS)
            for name, pid in pids.items():
                histories[name].append(usage(pid))
    assert_flat(histories, slack_kib=512)


def measure(launcher, kind, count):
    """The memory while `count` things are held, and the CPU time of making, using and freeing them."""
    with Subject(launcher, f"many_{kind}") as subject:
        pids = [subject.pid, *(workers(launcher) if isinstance(launcher, ThroughOutboard) else [])]
        before = [usage(pid) for pid in pids]
        subject.go_on(count)
        kib = sum((usage(pid) - start).kib for pid, start in zip(pids, before, strict=True))
        subject.go_on()
        seconds = sum((usage(pid) - start).seconds for pid, start in zip(pids, before, strict=True))
    wait_until(lambda: not isinstance(launcher, ThroughOutboard) or not workers(launcher))
    return kib, seconds


@full_only
@pytest.mark.usefixtures("test_driver_only")
@pytest.mark.parametrize("kind", USUAL)
def test_ten_times_as_many(direct, remote, kind):
    """Twice the cost for each is allowed, for caches that overflow. A quadratic cost gives ten times."""
    usual = USUAL[kind]
    for name, launcher in {"the test driver alone": direct, "through Outboard": remote}.items():
        (kib, seconds), (more_kib, more_seconds) = (measure(launcher, kind, n) for n in (usual, 10 * usual))
        print(
            f"\n{usual} and {10 * usual} {kind}, {name}: {seconds / usual * 1e6:.1f} and"
            f" {more_seconds / usual * 1e5:.1f} µs each, {kib / usual:.2f} and {more_kib / usual / 10:.2f} KiB each",
            end="",
        )
    assert more_kib <= 20 * kib
    assert more_seconds <= 20 * seconds
