"""The content cache, judged by the bytes that cross the link. mover.c checks those that reach the device."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import signal
import subprocess
import threading
import time

import pytest
from content_rig import MIB, OVERHEAD, content_of, wait_until
from launchers import ThroughOutboard, clean_environment, run_to_end

WEIGHTS = f"noise:1:{3 * MIB + 70001}"


def test_uploads_and_modules_cross_once_even_after_a_restart(serve):
    steps = [WEIGHTS, f"bf16:2:{MIB}:pinned", f"module:3:{MIB + 500000}", "module:4:20000"]
    server = serve()
    assert server.fill(*steps, until=8) > 4 * MIB
    first_round_trips = server.report["round_trips"]
    assert {entry.stat().st_mode & 0o777 for entry in server.entries()} == {0o600}

    server = serve()
    assert server.move(*steps) < OVERHEAD
    assert server.report["round_trips"] <= first_round_trips


@pytest.mark.parametrize("how", ["pinned", "unread"])
def test_a_new_process_resends_nothing_on_a_link_that_is_really_timed(serve, how):
    """At 10 ms and 1 Gbit/s. Nothing waits for the first process's worker to write what it has."""
    server = serve(link=(10_000, 1000), test_link_rate="0")
    step = f"noise:1:{64 * MIB}:{how}"
    assert server.move(step) > 64 * MIB
    assert [sent for _ in range(2) if (sent := server.move(step)) >= 1_000_000] == []


@contextlib.contextmanager
def stalled_disk(server):
    """Whoever adds an entry waits for this lock. It is released a while after the body, once the grace that any other
    worker gets is over."""
    server.fill("module:1:20000", until=1)
    usage = (server.entries()[0].parent / "usage").open()
    with server.pausing("module:2:20000", "pause", WEIGHTS):  # a new module waits until the cache is open
        fcntl.flock(usage, fcntl.LOCK_EX)
    release = threading.Timer(0.6, usage.close)
    release.start()
    yield
    release.join()


def test_a_worker_outlasts_its_program_to_fill_the_cache_and_the_next_waits_for_that(server):
    with stalled_disk(server):
        assert server.move(WEIGHTS) < OVERHEAD


def test_a_server_that_stops_fills_the_cache_first(serve):
    with stalled_disk(serve()):
        assert len(serve().entries()) == 6


def test_repeats_within_a_session_cross_once(server):
    assert server.move(f"tiled:1:{6 * MIB}", f"tiled:1:{2 * MIB}:pinned") < MIB + OVERHEAD


def test_a_link_waits_three_times_and_its_input_crosses_once(server):
    step = "link:1:500000"
    assert server.move(step) > 250000
    once = server.report["round_trips"]
    assert server.move(step, step, step) < OVERHEAD
    assert server.report["round_trips"] <= once + 2 * 3


def flip_a_bit(entry):
    data = bytearray(entry.read_bytes())
    data[len(data) // 2] ^= 1
    entry.write_bytes(data)


def make_a_pipe(entry):
    entry.unlink()
    os.mkfifo(entry)


def test_damage_that_the_client_cannot_know_of_costs_a_resend(server):
    server.fill(f"noise:1:{6 * MIB}", until=6)
    with server.pausing("module:1:20000", "pause", f"noise:1:{6 * MIB}", "pause") as program:
        wait_until(lambda: len(server.entries()) == 7)
        entries = [entry for entry in server.entries() if entry.stat().st_size == MIB]
        sound = list(map(content_of, entries))
        flip_a_bit(entries[0])
        os.truncate(entries[1], 1000)
        entries[2].unlink()
        shutil.copy(entries[5], entries[3])
        make_a_pipe(entries[4])
        print(file=program.stdin, flush=True)
        assert program.stdout.readline() == "paused\n"
        wait_until(lambda: all(entry.is_file() for entry in entries))
    assert 5 * MIB < server.report["bytes_sent"] < 5 * MIB + OVERHEAD
    assert list(map(content_of, entries)) == sound
    assert server.server_log().count("was damaged") == 1


def test_a_damaged_module_costs_a_resend(server):
    sent = server.fill(f"module:1:{MIB}", until=1)
    (entry,) = server.entries()
    sound = content_of(entry)
    flip_a_bit(entry)
    resent = server.fill(f"module:1:{MIB}", until=lambda: content_of(entry) == sound)
    assert resent > sent - OVERHEAD


def test_a_cache_that_is_removed_under_a_session_costs_a_resend(server):
    with server.pausing(WEIGHTS, "pause", WEIGHTS, WEIGHTS):
        wait_until(lambda: len(server.entries()) == 4)
        shutil.rmtree(server.cache)
    server.fill(WEIGHTS, until=4)


def test_a_cut_loses_no_parcel(server):
    with server.pausing("pause", f"noise:1:{4 * MIB}", "pause") as program:
        print(file=program.stdin, flush=True)
        wait_until(server.entries)
        server.relay.send_signal(signal.SIGUSR1)
        assert program.stdout.readline() == "paused\n"


def test_the_least_recently_used_goes_first(serve):
    server = serve(cache_limit="3.5M")
    kept, evicted, other, new = (f"noise:{seed}:{MIB}" for seed in range(4))
    for count, step in enumerate([kept, evicted, other], 1):
        server.fill(step, until=count)
    for entry in server.entries():  # whatever the file system's clock
        os.utime(entry, (entry.stat().st_mtime - 100,) * 2)
    before = server.entries()
    assert server.move(kept, other) < OVERHEAD
    server.fill(new, until=lambda: set(server.entries()) - set(before))
    assert len(server.entries()) == 3
    assert server.move(kept, other, new) < OVERHEAD
    assert server.move(evicted) > MIB

    server = serve(cache_limit="1.5M")
    server.fill(until=1)


def test_a_model_larger_than_the_cache_keeps_a_part_of_itself(serve):
    tensor = MIB // 4
    model = [f"noise:{seed}:{tensor}" for seed in range(20)]
    server = serve(cache_limit="4M")
    server.fill(*model, until=lambda: "raise --cache-limit" in server.server_log())
    assert server.listing()["bytes"] == 4 * MIB
    assert server.move(f"noise:99:{tensor}", *model) < 12 * tensor  # by last use alone, it would be all 21


def test_a_disk_that_takes_no_more_costs_a_resend(server):
    server.fill("module:1:20000", until=1)
    (server.entries()[0].parent / "draft").mkdir()  # so that each write fails, for root too
    with server.pausing(WEIGHTS, "pause", WEIGHTS):
        wait_until(lambda: "cannot add to the cache" in server.server_log())
    assert server.report["bytes_sent"] > 6 * MIB
    assert len(server.entries()) == 1


def test_a_lost_count_is_taken_again(serve):
    server = serve(cache_limit="2.5M")
    server.fill(f"noise:1:{2 * MIB}", until=2)
    before = server.entries()
    (before[0].parent / "usage").write_text("nonsense")
    for entry in before:
        os.utime(entry, (0, 0))
    server.fill(f"noise:2:{MIB}", until=lambda: set(server.entries()) - set(before))
    assert len(server.entries()) == 2


def test_keys_share_nothing(serve, tmp_path):
    serve().fill(WEIGHTS, until=4)
    (other := tmp_path / "other").mkdir()
    server = serve(other)
    assert server.fill(WEIGHTS, until=8) > 3 * MIB
    assert [key["entries"] for key in server.listing()["keys"]] == [4, 4]


def test_a_name_lets_a_new_key_take_over(serve, tmp_path):
    serve(cache_as="lab").fill(WEIGHTS, until=4)
    (other := tmp_path / "other").mkdir()
    server = serve(other, cache_as="lab")
    assert server.move(WEIGHTS) < OVERHEAD
    assert [key["name"] for key in server.listing()["keys"]] == ["lab"]


def test_a_key_unused_for_a_month_loses_its_folder(serve):
    server = serve()
    server.fill(f"noise:1:{MIB}", until=1)
    folder = server.entries()[0].parents[1]
    for days, is_kept in [(29, True), (31, False)]:
        os.utime(folder, (time.time() - days * 86400,) * 2)
        serve()
        assert folder.exists() == is_kept


def test_either_side_turns_it_off(serve):
    step = f"noise:1:{MIB}"
    server = serve()
    server.fill(step, until=1)
    assert server.move(step, step, f"noise:2:{MIB}", env={"OUTBOARD_NO_CACHE": "1"}) > 3 * MIB
    command = server.command(server.mover, step)
    assert run_to_end([*command[:2], "--no-cache", *command[2:]], clean_environment()).stdout == "ok\n"
    assert server.report["bytes_sent"] > MIB
    for setting in [{"no_cache": "1"}, {"cache_limit": "0"}]:
        assert serve(**setting).move(step, f"noise:2:{MIB}") > 2 * MIB
    assert len(server.entries()) == 1


def test_small_uploads_are_left_alone(server):
    size = 256 * 1024 - 1
    assert server.move(f"zeros:0:{size}", f"zeros:0:{size}:pinned") > 2 * size
    assert not server.entries()


MALFORMED = ["past-the-window", "too-large", "twice", "no-label", "short-body", "not-zstd", "other-size", "waited"]
MALFORMED += ["long-slices", "abandoned-image"]


@pytest.mark.parametrize(
    ("mistake", "answer"), [("false-digest", "missing"), *((mistake, "malformed parcel") for mistake in MALFORMED)]
)
def test_a_faulty_client_is_not_believed(server, build_dir, mistake, answer):
    assert answer in server.check(build_dir / "tests/content/bad_parcels", mistake)
    false_name = hashlib.sha256(b"outboard cache name" + hashlib.sha256(b"but this").digest()).hexdigest()
    assert false_name not in [entry.name for entry in server.entries()]


def test_the_command_lists_and_clears(server):
    assert server.cli().stdout.startswith("0 entries")
    server.fill(WEIGHTS, until=4)
    listing = server.listing()
    (key,) = listing["keys"]
    assert (listing["version"], listing["entries"], listing["bytes"]) == (1, 4, 3 * MIB + 73728)
    assert (key["name"], key["entries"]) == ("owner", 4)
    assert abs(key["last_used"] - time.time()) < 600
    assert server.cli("list", "OWNER").stdout.splitlines()[1].split()[:3] == ["owner", key["id"], "4"]

    for arguments in [("clear", "nobody"), ("claer",), ("clear", "owner", "extra")]:
        refused = server.cli(*arguments)
        assert refused.returncode == 2
        assert arguments[-1] in refused.stderr
    (bystander := server.entries()[0].with_name("notes.txt")).write_text("mine")
    with server.pausing(WEIGHTS, "pause", WEIGHTS):
        assert server.cli("clear", key["id"]).stdout.startswith("removed 4 entries")
        assert not server.entries()
        assert not list(server.cache.glob("content/*/answers/*"))
    assert bystander.exists()


@pytest.mark.parametrize(
    ("flag", "value", "status", "complaint"),
    [
        ("--cache-limit", "plenty", 2, "--cache-limit takes a size"),
        ("--cache-limit", "32", 2, "--cache-limit takes a size"),
        ("--cache-as", "a/b", 2, "--cache-as takes"),
        ("--cache-dir", "/dev/null/x", 1, "cannot keep a cache in /dev/null/x"),
    ],
)
def test_serve_refuses_a_bad_setting(build_dir, tmp_path, flag, value, status, complaint):
    command = [build_dir / "bin/outboard", "serve", "--listen", "127.0.0.1:0", "--key-file", tmp_path / "key"]
    done = subprocess.run([*command, flag, value], env=clean_environment(), capture_output=True, text=True, timeout=60)
    assert done.returncode == status
    assert complaint in done.stderr


def test_a_server_without_a_home_goes_without(build_dir, on_gpu, tmp_path):
    with ThroughOutboard(build_dir, on_gpu, tmp_path, {"XDG_CACHE_HOME": "/dev/null/x"}) as server:
        assert server.check(build_dir / "tests/content/mover", WEIGHTS) == "ok\n"
        assert "serving without a content cache" in server.server_log()
