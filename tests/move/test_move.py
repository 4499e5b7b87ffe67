"""Moving a running session to its standby."""

import contextlib
import os
import random
import re
import select
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from launchers import PATIENCE_SECONDS, clean_environment
from moving import Server, eventually, standby_options


class Program:
    def __init__(self, command, errors, env):
        self.errors = errors
        with open(errors, "w") as file:
            self.process = subprocess.Popen(
                command,
                env=clean_environment() | env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
                start_new_session=True,
            )

    def said(self):
        return self.errors.read_text(errors="replace")

    def pid(self):
        """Of the process that uses CUDA."""
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getsid(int(folder.name)) == self.process.pid and (folder / "comm").read_text() == "traveller\n":
                    return int(folder.name)
        raise AssertionError(self.said())

    def await_ready(self):
        assert self.process.stdout.readline() == "ready\n", self.said()

    def tell(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def go_on(self):
        self.tell()
        self.await_ready()

    def finish(self):
        output, _ = self.process.communicate(timeout=PATIENCE_SECONDS)
        assert self.process.returncode == 0, self.said()
        return output

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate() if not self.process.stdin.closed else self.process.wait()


class Site:
    """Two servers, and programs that start on the first."""

    def __init__(self, stack, build_dir, on_gpu, folder):
        self.stack, self.build_dir, self.on_gpu, self.folder = stack, build_dir, on_gpu, folder
        self.a, self.b = self.add_server(folder / "a"), self.add_server(folder / "b")

    def add_server(self, folder, is_local=False):
        server = Server(self.build_dir, self.on_gpu, folder, is_local)
        self.stack.callback(server.close)
        self.stack.callback(lambda: print(server.log()))
        return server

    def add_local_server(self):
        """Another server cannot reach it, since that takes TCP. Its path must be short."""
        return self.add_server(Path(self.stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))) / "c", True)

    def add_relay(self, server):
        command = [self.build_dir / "bin/slow_link", "0", server.address.split(":")[1], "0"]
        relay = self.stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self.stack.callback(relay.kill)
        return relay, f"127.0.0.1:{int(relay.stdout.readline())}"

    def run(self, *command, options=None, env=None):
        options = standby_options(self.b) if options is None else options
        program = Program(self.a.command("run", *options, "--", *command), self.folder / "errors", env or {})
        self.stack.callback(program.kill)
        self.stack.callback(lambda: print(program.said()))
        return program

    def start(self, subject, options=None, env=None):
        program = self.run(self.build_dir / "tests/move/traveller", subject, options=options, env=env)
        program.await_ready()
        return program


@pytest.fixture
def site(build_dir, on_gpu, tmp_path):
    with contextlib.ExitStack() as stack:
        made = Site(stack, build_dir, on_gpu, tmp_path)
        made.a.start()
        yield made


def add_guest(site, *terms):
    """Returns the file of a second key of the standby's."""
    command = [site.b.outboard, "key", "add", "guest", *terms, "--key-file", site.b.key]
    guest = site.folder / "guest"
    guest.touch(0o600)
    guest.write_text(subprocess.check_output(command, env=clean_environment(), text=True))
    return guest


def pass_on(one, other):
    for source in select.select([one, other], [], [], 0.05)[0]:
        (other if source is one else one).sendall(source.recv(1 << 20))


def must_move(server):
    done = server.move()
    assert (done.returncode, done.stderr) == (0, "")


def must_stay(server, why):
    done = server.move()
    assert done.returncode != 0 and why in done.stderr


@pytest.mark.parametrize("subject", ["has_everything", "has_graph_memory", "has_managed_variables"])
def test_everything_moves_there_and_back(site, subject):
    program, here, there = site.start(subject), site.a, site.b
    for _ in range(3):
        there.start()
        must_move(here)
        here.stop()
        program.go_on()
        here, there = there, here
    program.finish()
    lines = program.said().splitlines()
    assert lines[0] == f"outboard: moving the session from {site.a.address} to {site.b.address}"
    assert lines[1].startswith(f"outboard: the session has moved to {site.b.address}, from server to server; ")
    assert len(lines) == 6


def test_it_goes_through_the_client_when_the_servers_cannot_meet(site):
    standby = site.add_local_server().start()
    program = site.start("has_everything", standby_options(standby))
    must_move(site.a)
    site.a.stop()
    program.go_on()
    program.finish()
    assert "through this machine" in program.said()


def test_a_server_can_be_told_not_to_dial(site):
    site.a.stop()
    site.a.start("--no-direct-moves")
    site.b.start()
    program = site.start("keeps_a_secret")
    must_move(site.a)
    program.finish()
    assert "through this machine" in program.said()


def test_a_standby_with_a_name_is_reached_from_server_to_server(site):
    site.b.start()
    program = site.start("keeps_a_secret", standby_options(site.b, site.b.address.replace("127.0.0.1", "localhost")))
    must_move(site.a)
    program.finish()
    assert "from server to server" in program.said()


def test_a_dial_that_fails_tells_nothing_and_costs_only_time(site):
    """The standby's address leads to it for the client, and is refused by the time that the old server dials."""
    site.b.start()
    listener = site.stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    program = site.start("keeps_a_secret", [*standby_options(site.b, address), "--lanes", "0"])
    with site.a.start_move() as move:
        listener.settimeout(PATIENCE_SECONDS)
        client = site.stack.enter_context(listener.accept()[0])
        listener.close()
        began = time.monotonic()
        standby = site.stack.enter_context(socket.create_connection(("127.0.0.1", int(site.b.address.split(":")[1]))))
        while move.poll() is None:
            pass_on(client, standby)
        assert move.returncode == 0 and time.monotonic() - began >= 2
    assert "through this machine" in program.said() and "refused" not in program.said() + site.a.log()


def test_sigterm_moves_it(site):
    site.b.start()
    program = site.start("has_everything")
    site.a.stop(signal.SIGTERM)
    program.go_on()
    program.finish()
    assert "has moved to" in program.said() and "save your work" not in program.said()


def test_a_stopping_server_waits_for_a_standby_that_is_not_up(site):
    program = site.start("holds_much")
    site.a.process.send_signal(signal.SIGTERM)
    eventually(lambda: "the session stays" in program.said(), "the first try has failed")
    site.b.start()
    site.a.process.wait(PATIENCE_SECONDS)
    program.finish()


def test_the_client_keeps_it_until_the_same_address_is_served_again(site):
    program = site.start("has_everything", ["--standby", site.a.address])
    for _ in range(2):
        site.a.stop(signal.SIGTERM)
        program.tell()
        site.a.start()
        program.await_ready()
    program.finish()
    assert program.said().count("keeping the session on this machine") == 2


@pytest.mark.parametrize("is_damaged", [False, True])
def test_what_the_client_keeps_is_encrypted_and_checked(site, is_damaged):
    program = site.start("keeps_a_secret", ["--standby", site.a.address], {"TMPDIR": str(site.folder)})
    site.a.stop(signal.SIGTERM)
    (kept,) = [fd for fd in Path(f"/proc/{program.pid()}/fd").iterdir() if "outboard-session-" in os.readlink(fd)]
    contents = kept.read_bytes()
    assert len(contents) > 1 << 20 and b"secret" not in contents
    with open(kept, "r+b") as file:
        file.seek(len(contents) // 2)
        file.write(bytes([contents[len(contents) // 2] ^ is_damaged]))
    site.a.start()
    program.process.communicate(timeout=PATIENCE_SECONDS)
    assert (program.process.returncode != 0) == is_damaged == ("its temporary file is damaged" in program.said())


def test_a_later_process_starts_on_the_standby(site):
    site.b.start()
    traveller = site.build_dir / "tests/move/traveller"
    program = site.run("sh", "-c", 'echo ready; read -r _; exec "$0" holds_much', traveller)
    program.await_ready()
    site.a.stop()
    program.go_on()
    assert site.b.session()["has_standby"]
    program.finish()
    assert program.said() == f"outboard: starting on the standby at {site.b.address}, since the server is away\n"


@pytest.mark.parametrize(("subject", "moves"), [("churns", 6), ("churns_managed_memory", 3)])
def test_it_moves_while_it_allocates_and_loads(site, subject, moves):
    site.b.start()
    program, here, there = site.start(subject), site.a, site.b
    for _ in range(int(os.environ.get("MOVES", moves))):
        must_move(here)
        here, there = there, here
    program.tell()
    program.finish()


def test_large_blocks_are_steered_before_and_after_a_move(site):
    site.b.start()
    program, here, there = site.start("allocates_large_blocks", env={"OUTBOARD_TEST_RUNWAY": "1"}), site.a, site.b
    for _ in range(3):
        must_move(here)
        program.go_on()
        here, there = there, here
    program.finish()


@pytest.mark.parametrize("subject", ["leaves_pages_behind", "fills_equal_gaps"])
def test_what_is_hard_to_rebuild_stays_right(site, subject):
    site.b.start()
    program = site.start(subject)
    must_move(site.a)
    program.finish()


@pytest.mark.parametrize("subject", ["is_capturing", "waits_for_itself", "runs_a_destructor"])
def test_the_pause_waits_for_a_good_moment(site, subject):
    site.b.start()
    program = site.start(subject)
    with site.a.start_move() as move:
        eventually(lambda: "moving the session" in program.said(), "the move has begun")
        time.sleep(0.7)
        assert move.poll() is None
        program.go_on()
        assert move.wait(PATIENCE_SECONDS) == 0
    site.a.stop()
    program.finish()


def test_a_parked_session_moves(site):
    site.a.stop()
    site.a.start("--park-after", "0.2s")
    site.b.start()
    program = site.start("holds_much")
    eventually(lambda: site.a.session()["parked"], "it is parked")
    must_move(site.a)
    program.finish()


# ---- The standby's cache ----

SLOW = {"OUTBOARD_TEST_LINK_RATE": "10000000", "OUTBOARD_DEBUG": "1"}  # so that uploads are cached


def warm_standby(site):
    site.b.start()
    command = site.b.command("run", "--", site.build_dir / "tests/move/traveller", "uploads")
    subprocess.run(command, env=clean_environment() | SLOW, input=b"", capture_output=True, check=True)
    site.b.await_empty()
    return sorted(site.b.folder.glob("cache/content/*/v2/" + "?" * 64))


def mebibytes_of_a_move(server, program):
    before = len(program.said())
    must_move(server)
    program.go_on()
    rounds = re.findall(r"copied ([\d.]+) (\w+) ahead", program.said()[before:])
    return sum(float(count) * {"B": 2**-20, "KiB": 2**-10, "MiB": 1}[unit] for count, unit in rounds)


def test_what_the_standbys_cache_holds_does_not_cross(site):
    warm_standby(site)
    program = site.start("uploads", env=SLOW)
    assert 1 <= mebibytes_of_a_move(site.a, program) < 2  # the piece that has changed
    assert 1 <= mebibytes_of_a_move(site.b, program) < 2
    program.finish()


def test_another_keys_cache_is_not_used(site):
    guest = add_guest(site)
    warm_standby(site)
    program = site.start("uploads", ["--standby", site.b.address, "--standby-key-file", guest], SLOW)
    assert mebibytes_of_a_move(site.a, program) >= 10
    program.finish()


def test_a_damaged_cache_costs_only_time(site):
    for entry in warm_standby(site):
        entry.write_bytes(bytes(entry.stat().st_size))
    program = site.start("uploads", env=SLOW)
    assert mebibytes_of_a_move(site.a, program) >= 10
    program.finish()
    assert program.said().count("moving the session") == 1 and "stays" not in program.said()


# ---- Staying ----


def test_without_a_standby_it_says_so(site):
    program = site.start("holds_much", [])
    assert not site.a.session()["has_standby"]
    must_stay(site.a, "its program was started without --standby")
    assert "has no session 99" in site.a.ask("move", 99).stderr
    program.finish()
    assert program.said() == ""


def test_status_says_why_it_cannot_move_before_anyone_tries(site):
    site.b.start()
    program = site.start("shares_memory")
    why = "it shares memory or events with another process"
    eventually(lambda: f"session 1 cannot move: {why}\n" in site.a.ask("status").stdout, "status says why")
    must_stay(site.a, why)
    program.finish()
    assert program.said() == f"outboard: the session cannot move: {why}\n"
    assert "session 1" not in site.b.log()


@pytest.mark.parametrize(
    ("subject", "why"),
    [
        ("has_a_clone_for_a_while", "it has both a graph and its clone"),
        ("embeds_a_user_object", "it has a user object in a child graph, or in an updated graph"),
    ],
)
def test_an_obstacle_can_pass(site, subject, why):
    site.b.start()
    program = site.start(subject)
    eventually(lambda: site.a.session().get("cannot_move") == why, "status says why")
    program.go_on()
    eventually(lambda: "cannot_move" not in site.a.session(), "it can move")
    must_move(site.a)
    program.finish()


def test_it_stays_if_the_standby_is_down_or_refuses_its_key(site):
    program = site.start("holds_much")
    must_stay(site.a, site.b.address)
    key = site.b.key.read_text()
    site.b.key.write_text("f" * 64)
    site.b.start()
    must_stay(site.a, "wrong key")
    program.go_on()
    site.b.stop()
    site.b.key.write_text(key)
    site.b.start()
    must_move(site.a)
    program.finish()


def test_it_stays_if_its_key_has_no_room_there(site):
    guest = add_guest(site, "--memory", "32MiB")
    site.b.start()
    program = site.start("holds_much", ["--standby", site.b.address, "--standby-key-file", guest])
    must_stay(site.a, "it has no room for")
    program.finish()
    site.b.await_empty()


def test_it_stays_if_the_standby_has_another_driver(site, on_gpu):
    if on_gpu:
        pytest.skip("needs the test driver")
    site.b.start(env={"OUTBOARD_TEST_DRIVER_VERSION": "13010"})
    program = site.start("holds_much")
    must_stay(site.a, "its driver is for CUDA 13.1, and the session's for 13.0")
    program.finish()


def test_a_mapping_in_the_drivers_way_only_spoils_the_attempt(site, on_gpu):
    if on_gpu:
        pytest.skip("needs the test driver")
    site.b.start(env={"OUTBOARD_TEST_INTRUDER": "1"})
    program = site.start("holds_much", env={"OUTBOARD_DEBUG": "1"})
    must_stay(site.a, "its driver does not reserve the session's addresses")
    program.finish()
    assert program.said().count("starting the move over") == 7


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--standby", "a:b:c]"], '--standby is "a:b:c]", which is not an address'),
        (["--standby", "a,b,c,d,e"], "at most 4 standbys"),
        (["--standby-key-file", "key"], "--standby-key-file needs --standby"),
        (["--standby", "127.0.0.1:1", "--standby-key-file", "/absent"], "/absent"),
    ],
)
def test_bad_options_are_refused_at_the_start(site, options, complaint):
    done = site.a.ask("run", *options, "--", "true")
    assert done.returncode != 0 and complaint in done.stderr


@pytest.mark.usefixtures("plain_build")
def test_what_is_kept_for_a_move_does_not_grow_with_the_calls(site):
    program = site.start("makes_and_destroys")
    status = Path(f"/proc/{site.a.session()['worker_pid']}/status")

    def resident_kib():
        return int(status.read_text().split("RssAnon:")[1].split()[0])

    program.go_on()
    before = resident_kib()
    for _ in range(4):
        program.go_on()
    assert resident_kib() - before < 4096  # it would be 10 MiB
    program.finish()


# ---- Accidents in the middle of a move ----


def start_a_move_and_wait(site, program, seed):
    move = site.stack.enter_context(site.a.start_move())
    eventually(lambda: "moving the session" in program.said(), "the move has begun")
    time.sleep(random.Random(seed).choice([0, 0.02, 0.06, 0.15]) * random.Random(-seed).random())
    return move


def kill_workers(server):
    for session in server.sessions():
        with contextlib.suppress(ProcessLookupError):
            os.kill(session["worker_pid"], signal.SIGKILL)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("victim", ["client", "old worker", "new worker"])
def test_a_death_has_a_clear_outcome_and_leaves_nothing(site, victim, seed):
    site.b.start()
    program = site.start("holds_much")
    move = start_a_move_and_wait(site, program, seed)
    if victim == "client":
        program.process.kill()
    else:
        kill_workers(site.a if victim == "old worker" else site.b)
    move.wait(PATIENCE_SECONDS)
    program.process.communicate(timeout=PATIENCE_SECONDS)
    has_moved = "has moved" in program.said()
    if victim != "client" and has_moved == (victim == "old worker"):
        assert program.process.returncode == 0
        assert has_moved or "the session stays" in program.said()
    elif victim != "client":
        assert program.process.returncode != 0 and "and with it all that was on the GPU" in program.said()
        assert "wanted" not in program.said().replace("wanted CUDA_SUCCESS", "")
    site.a.await_empty()
    site.b.await_empty()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("cut", ["old", "new"])
def test_a_cut_loses_nothing(site, cut, seed):
    site.b.start()
    relay, address = site.add_relay(site.a if cut == "old" else site.b)
    options = [*standby_options(site.b), "--server", address] if cut == "old" else standby_options(site.b, address)
    program = site.start("holds_much", options)
    move = start_a_move_and_wait(site, program, seed)
    relay.send_signal(signal.SIGUSR1)
    has_moved = move.wait(PATIENCE_SECONDS) == 0
    (site.a if has_moved else site.b).await_empty()
    program.finish()
    assert ("has moved" if has_moved else "the session stays") in program.said()


# ---- Whole programs ----


# Seeds from 64 on use mapped host memory, and from 300 on paging is at its busiest.
WAYS = {
    "plain": (1, {}),
    "slow-link": (64, {"OUTBOARD_TEST_LINK_RATE": "10000000"}),
    "relaxed": (1000, {"OUTBOARD_RELAXED": "1"}),
    "paged": (300, {"OUTBOARD_TEST_HASTY_PAGING": "1"}),
}


@pytest.mark.usefixtures("plain_build")
@pytest.mark.parametrize("way", WAYS)
def test_random_programs_agree_however_they_are_moved(site, direct, way):
    site.b.start()
    first, env = WAYS[way]
    differ, pauses = site.build_dir / "tests/differential/differ", random.Random(first)
    with open(site.folder / "digests", "w") as digests, open(site.folder / "errors", "w") as errors:
        command = site.a.command("run", *standby_options(site.b), "--", differ, first, 1_000_000)
        process = subprocess.Popen(command, env=clean_environment() | env, stdout=digests, stderr=errors)
    site.stack.callback(process.wait)
    site.stack.callback(process.kill)
    site.stack.callback(lambda: print((site.folder / "errors").read_text()))
    eventually((site.folder / "digests").read_text, "the first program has run")
    here, there = site.a, site.b
    for _ in range(int(os.environ.get("MOVES", "4"))):
        time.sleep(pauses.uniform(0, 0.1))
        must_move(here)
        here, there = there, here
    count = len((site.folder / "digests").read_text())
    eventually(lambda: len((site.folder / "digests").read_text()) > count, "a program has run after the last move")
    assert process.poll() is None
    process.kill()
    lines = (site.folder / "digests").read_text().splitlines()
    for done in range(0, len(lines), 500):  # so that a long soak does not outlast the launcher's patience
        some = lines[done : done + 500]
        assert direct.check(differ, str(first + done), str(len(some))).splitlines() == some
