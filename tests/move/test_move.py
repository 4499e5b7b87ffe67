"""Moving a running session to its standby."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from launchers import PATIENCE_SECONDS, clean_environment
from moving import Server, eventually, standby_options

REPOSITORY = Path(__file__).parents[2]


class Program:
    def __init__(self, command, errors):
        self.errors = errors
        with open(errors, "w") as file:
            self.process = subprocess.Popen(
                command,
                env=clean_environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
                start_new_session=True,
            )

    def said(self):
        return self.errors.read_text(errors="replace")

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

    def run(self, *command, options=None):
        options = standby_options(self.b) if options is None else options
        program = Program(self.a.command("run", *options, "--", *command), self.folder / "errors")
        self.stack.callback(program.kill)
        self.stack.callback(lambda: print(program.said()))
        return program

    def start(self, subject, options=None):
        program = self.run(self.build_dir / "tests/move/traveller", subject, options=options)
        program.await_ready()
        return program


@pytest.fixture
def site(build_dir, on_gpu, tmp_path):
    with contextlib.ExitStack() as stack:
        made = Site(stack, build_dir, on_gpu, tmp_path)
        made.a.start()
        yield made


def must_move(server):
    done = server.move()
    assert (done.returncode, done.stderr) == (0, "")


def must_stay(server, why):
    done = server.move()
    assert done.returncode != 0 and why in done.stderr


def test_everything_moves_there_and_back(site):
    program, here, there = site.start("has_everything"), site.a, site.b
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


def test_it_moves_while_it_allocates_and_loads(site):
    site.b.start()
    program, here, there = site.start("churns"), site.a, site.b
    for _ in range(int(os.environ.get("MOVES", "6"))):
        must_move(here)
        here, there = there, here
    program.tell()
    program.finish()


@pytest.mark.parametrize("subject", ["is_capturing", "waits_for_itself"])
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


def test_an_obstacle_can_pass(site):
    site.b.start()
    program = site.start("has_a_clone_for_a_while")
    eventually(lambda: site.a.session().get("cannot_move") == "it has both a graph and its clone", "status says why")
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
    command = [site.b.outboard, "key", "add", "guest", "--memory", "32MiB", "--key-file", site.b.key]
    guest = site.folder / "guest"
    guest.touch(0o600)
    guest.write_text(subprocess.check_output(command, env=clean_environment(), text=True))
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


@pytest.mark.usefixtures("plain_build")
def test_random_programs_agree_however_they_are_moved(site, direct):
    site.b.start()
    differ, pauses = site.build_dir / "tests/differential/differ", random.Random(1)
    with open(site.folder / "digests", "w") as digests, open(site.folder / "errors", "w") as errors:
        command = site.a.command("run", *standby_options(site.b), "--", differ, 1, 1_000_000)
        process = subprocess.Popen(command, env=clean_environment(), stdout=digests, stderr=errors)
    site.stack.callback(process.wait)
    site.stack.callback(process.kill)
    here, there, moves, failures = site.a, site.b, 0, []
    while moves < int(os.environ.get("MOVES", "10")) and len(failures) <= moves // 10 + 1:
        time.sleep(pauses.uniform(0, 0.1))
        if (done := here.move()).returncode == 0:
            here, there, moves = there, here, moves + 1
        elif "a large allocation of managed memory" not in done.stderr:
            failures.append(done.stderr)
    assert process.poll() is None, (site.folder / "errors").read_text()
    process.kill()
    lines = (site.folder / "digests").read_text().splitlines()
    assert lines and direct.check(differ, "1", str(len(lines))).splitlines() == lines
    print(f"{len(lines)} programs, {moves} moves, and these failures: {failures}")
    assert len(failures) <= moves // 10 + 1


RUN_WORKLOAD = """
import select, sys
sys.path.insert(0, sys.argv[1])
import workloads
step, count = workloads.WORKLOADS[sys.argv[2]][0](), int(sys.argv[3])
step(1)
print("ready", flush=True)
done = 0
while done < count or not (count or select.select([sys.stdin], [], [], 0.02)[0]):
    step(1)
    done += 1
print(done, step(1))
"""


@pytest.mark.gpu
@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", ["gpt-train", "llm-decode", "graph-replay", "jax-train"])
def test_a_workload_that_is_moved_three_times_ends_with_natives_check(site, direct, name):
    command = [sys.executable, "-c", RUN_WORKLOAD, REPOSITORY / "bench", name]
    program, here, there = site.run(*command, 0), site.a, site.b
    program.await_ready()
    for _ in range(3):
        there.start()
        must_move(here)
        here.stop()
        here, there = there, here
    steps, check = program.finish().split()
    native = direct.check(*command, steps).split()[-1]
    print(f"after {steps} steps: {check}, and natively {native}")
    assert float(check) == pytest.approx(float(native), rel=1e-2)
