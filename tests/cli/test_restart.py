"""`outboard restart`: the server changes its release and settings, and all that it serves goes on."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from cli_rig import GREETING, PATIENCE, assert_one_line, children, greeting, is_gone, process_name, wait_until
from restart_rig import ROOT, Site, build_later_release
from shared_server import GIB, MIB, OUT_OF_MEMORY, UNAVAILABLE, Puppet
from store_rig import Client, store_process
from test_cut_sessions import Traveller
from test_operating import get
from test_resume import Program, start_relay

LATER = "999.0.0"
UNCHANGED = ("", "")
WITH_RELEASE = dict.fromkeys(["supervisor/session.c", "supervisor/status.c", "supervisor/restart.c"], UNCHANGED)
LAYOUTS = ROOT / "tests/compatibility/shared_layouts.json"


@pytest.fixture
def any_site(build_dir: Path, on_gpu: bool, tmp_path: Path) -> Iterator[Site]:
    with contextlib.closing(Site(build_dir, tmp_path.resolve(), on_gpu)) as made:
        yield made
    for log in tmp_path.glob("server-*.log"):
        print(log.read_text())  # shown if the test failed


@pytest.fixture
def site(any_site: Site, on_gpu: bool) -> Site:
    if on_gpu:
        pytest.skip("uses the test driver: run make test")
    return any_site


class Holder:
    """A program with data on the GPU."""

    def __init__(self, site: Site, key: str = "owner", size: int = MIB) -> None:
        self.ask: Puppet = site.puppet(key)
        self.address = self.ask(f"alloc({size})")
        assert self.ask(f"fill({self.address}, MIB, 1234)") is None

    def has_its_data(self) -> bool:
        return bool(self.ask(f"read({self.address})") == 1234) and self.ask.errors.read_text() == ""


def descriptors(site: Site) -> int:
    return len(os.listdir(f"/proc/{site.server.process.pid}/fd"))


def test_a_running_program_notices_nothing_and_nothing_leaks(site: Site) -> None:
    site.begin("--metrics", "127.0.0.1:0", "--store-dir", site.home / "store")
    program = Program(site)
    wait_until(site.server.standbys)
    workers, spare, before = site.server.workers(), site.server.standbys(), descriptors(site)
    for _ in range(3):
        assert "1 session goes on" in site.restart()
        program.goes_on()
    site.server.process.send_signal(signal.SIGUSR2)
    wait_until(lambda: site.logged("restarted as release") == 4)
    wait_until(lambda: site.server.standbys() not in ([], spare) and descriptors(site) <= before)
    wait_until(lambda: len(children(site.server.process.pid)) == 3)  # with the spare worker and the store
    assert site.server.workers() == workers and process_name(site.server.process.pid) == "outboard"
    assert get(site, "/healthz")[0] == 200
    assert 'outboard_sessions_started_total{key="owner"} 1\n' in get(site, "/metrics")[1]
    assert program.finish() == []
    wait_until(lambda: site.logged("session 1 of owner ended"))
    site.puppet()
    assert [each["session"] for each in site.sessions()] == [2]
    site.server.process.send_signal(signal.SIGINT)
    assert site.server.process.wait(PATIENCE) == 0


def test_an_upload_goes_on_across_a_restart_and_a_cut_after_it(site: Site) -> None:
    site.begin()
    relay = start_relay(site, site.server)
    puppet = site.puppet()
    address = puppet("alloc(24 * MIB)")
    puppet("state.update(sent=__import__('os').urandom(24 * MIB), back=ctypes.create_string_buffer(24 * MIB))")
    site.environment["OUTBOARD_SERVER"] = site.server.address
    (worker,) = [each["worker_pid"] for each in site.sessions()]
    os.kill(worker, signal.SIGSTOP)  # which keeps the upload under way
    puppet.ask(f"call('cuMemcpyHtoD_v2', {address}, state['sent'], 24 * MIB), call('cuCtxSynchronize')")
    site.restart()
    relay.send_signal(signal.SIGUSR1)
    site.restart()
    os.kill(worker, signal.SIGCONT)
    assert puppet.answer() == [None, None]
    assert puppet(f"call('cuMemcpyDtoH_v2', state['back'], {address}, 24 * MIB) or state['back'].raw == state['sent']")
    assert "is back;" in puppet.errors.read_text()


def test_sessions_that_are_cut_or_parked_come_back(site: Site) -> None:
    site.begin("--grace", "4", "--keep-parked", "1h")
    parked = Traveller(site, 4 * MIB)
    parked.leave()
    wait_until(lambda: parked.session()["parked"])
    site.configure("park-after = never")
    site.restart()
    cut = Traveller(site, 4 * MIB)
    cut.leave()
    site.restart()
    assert [(each["cut"], each["parked"]) for each in site.sessions()] == [(True, True), (True, False)]
    assert cut.has_its_data() and parked.has_its_data()


def test_old_and_new_sessions_share_their_keys_limits_and_make_room_for_each_other(site: Site) -> None:
    site.add_key("ada", "--memory", "2G", "--sessions", "2")
    site.begin()
    away = Traveller(site, 256 * MIB, "ada")
    site.restart()
    needy = site.puppet("ada")
    assert site.puppet("ada", starts=False)("start()") == UNAVAILABLE
    assert isinstance(needy("alloc(info()[0] - 64 * MIB)"), int)
    site.restart()
    assert needy("alloc(200 * MIB)") == OUT_OF_MEMORY
    away.leave()
    assert isinstance(needy("alloc(200 * MIB)"), int) and away.session()["parked"]


def test_the_successor_ends_and_explains_what_it_inherited(site: Site) -> None:
    site.add_key("ada")
    site.add_key("bob")
    site.begin()
    killed, crashed, ada, bob = Traveller(site, MIB), Holder(site), Holder(site, "ada"), Holder(site, "bob")
    killed.leave()
    assert site.cli("kill", killed.number).returncode == 0
    assert site.cli("key", "revoke", "ada").returncode == 0
    site.restart()
    killed.come_back()
    assert "error" in killed.ask.answer() and killed.has_said("`outboard kill`")
    os.kill(site.sessions()[0]["worker_pid"], signal.SIGKILL)
    wait_until(lambda: site.logged("died (Killed)") and site.logged("its key was revoked"))
    assert not crashed.has_its_data() and not ada.has_its_data() and bob.has_its_data()
    (worker,) = [each["worker_pid"] for each in site.sessions()]
    site.server.process.kill()
    wait_until(lambda: is_gone(worker))


def test_replacing_the_owners_key_ends_the_sessions_of_the_old_one(site: Site) -> None:
    site.add_key("ada")
    site.begin()
    owner, ada, writer = Holder(site), Holder(site, "ada"), Client(site)
    writer("put a 5 1")
    old = site.key_file.read_text()
    site.key_file.unlink()
    site.configure("grace = soon")
    site.refusal()
    assert not site.key_file.exists() and owner.has_its_data()
    site.configure()
    site.restart()
    wait_until(lambda: site.logged("its key was replaced"))
    assert not owner.has_its_data() and not isinstance(writer("get a"), int) and ada.has_its_data()
    assert "wrong key" in site.cli("status", env={"OUTBOARD_KEY": old}).stderr
    assert Client(site)("get a") == 5 and [each["name"] for each in site.status()["keys"]] == ["owner", "ada"]


@pytest.mark.parametrize("saves", [False, True])
def test_the_store_keeps_its_tensors_and_its_clients(site: Site, saves: bool) -> None:
    settings = [f"store-dir = {site.home}/store"] * saves
    site.configure(*settings)
    site.begin()
    relay = start_relay(site, site.server)
    waiter, process = Client(site), store_process(site.server)
    waiter.say(f"wait {waiter('put a 5 600')}")
    site.configure(f"store-dir = {site.home}/other")
    assert "store-dir cannot change" in site.refusal()
    site.configure(*settings)
    site.restart()
    relay.send_signal(signal.SIGUSR1)
    site.environment["OUTBOARD_SERVER"] = site.server.address
    assert Client(site)("put b 6 1") == waiter.hear() and waiter("get a") == 5
    assert store_process(site.server) == process and site.status()["keys"][0]["store_bytes"] > 600 << 10
    site.server.process.terminate()
    assert site.server.process.wait(PATIENCE) == 0
    if saves:
        site.begin()
        assert Client(site)("get b") == 6


FAILURES = {
    "settings": (["graec = 1"], None, "line 1: unknown setting graec"),
    "value": (["log-format = json", "grace = soon"], None, 'line 2: grace is "soon"'),
    "address": (["metrics = 127.0.0.1:{port}"], None, "Address already in use"),
    "crash": ([], "kill -KILL $$", "died as it started (Killed)"),
    "another program": ([], "true", "is not a release that can take over"),
    "release 0.2": ([], 'exec "$REAL" "$1-"', "is not a release that can take over"),
    "late settings": ([], '[ $1 = serve ] && echo graec >server-settings; exec "$REAL" "$@"', "have a mistake"),
    "late value": ([], '[ $1 = serve ] && echo grace=soon >server-settings; exec "$REAL" "$@"', 'grace is "soon"'),
    "late key": ([], '[ $1 = serve ] && echo >.config/outboard/key; exec "$REAL" "$@"', "does not hold a key"),
    "late folder": ([], '[ $1 = serve ] && echo cache-dir=/dev/null/x >server-settings; exec "$REAL" "$@"', "a cache"),
}


def test_a_successor_that_cannot_start_loses_nothing(site: Site) -> None:
    site.configure("store-limit = 3M")
    site.begin()
    holder, key = Holder(site), site.key_file.read_text()
    for name, (settings, script, cause) in FAILURES.items():
        site.configure(*(line.format(port=site.server.port) for line in settings))
        site.install(script or 'exec "$REAL" "$@"')
        assert cause in site.refusal(), name
        site.key_file.write_text(key)
        assert holder.has_its_data() and site.status()["keys"][0]["store_limit_bytes"] == 3 * MIB, name
    site.program.write_bytes(site.outboard.read_bytes()[:10])
    assert "cannot be executed" in site.refusal()
    site.program.unlink()
    assert "cannot open" in site.refusal()
    site.program.symlink_to(site.outboard)
    site.configure("store-limit = 5M")
    site.key_list.write_text("nonsense")
    assert "key.list" in site.refusal()
    site.key_list.unlink()
    site.restart()
    assert holder.has_its_data() and site.status()["keys"][0]["store_limit_bytes"] == 5 * MIB


def test_an_address_goes_only_when_no_session_may_need_it(site: Site, tmp_path_factory: pytest.TempPathFactory) -> None:
    path, port_file = tmp_path_factory.mktemp("s") / "gpu.sock", site.home / "port"
    site.configure("listen = 127.0.0.1:0")
    site.begin()  # for its key
    site.server.process = site.start(
        site.program, "serve", "--settings", site.settings, "--driver", site.driver, "--port-file", port_file
    )
    port = wait_until(lambda: port_file.exists() and port_file.read_text())
    site.configure(f"listen = 127.0.0.1:0,unix://{path}")
    site.restart()
    site.environment["OUTBOARD_SERVER"] = f"unix://{path}"
    holder = Holder(site)
    site.restart()
    site.configure("listen = 127.0.0.1:0")
    assert f"line 1: listen no longer has unix://{path}" in site.refusal()
    assert holder.has_its_data()
    holder.ask.end()
    wait_until(lambda: not site.sessions())
    site.restart()
    wait_until(lambda: not path.exists())
    assert port_file.read_text() == port and site.cli("status", "--server", f"127.0.0.1:{port.strip()}").returncode == 0


def test_clients_and_requests_that_arrive_meanwhile_are_served(site: Site) -> None:
    site.begin()
    with site.server.connect() as silent:  # it is waited for, but not for long
        silent.sendall(greeting())
        assert silent.recv(GREETING.size, socket.MSG_WAITALL)
        askers = [site.start(site.outboard, "restart", site.server.process.pid) for _ in range(3)]
        while any(each.poll() is None for each in askers):
            assert site.cli("run", "--", "true").returncode == 0
    assert [each.returncode for each in askers] == [0] * 3 and site.logged("restarted as release") == 3


def test_a_stop_wins_over_a_restart(site: Site) -> None:
    site.begin("--drain-timeout", "1h")
    holder = Holder(site)
    site.install('[ $1 = serve ] && kill -TERM $$; exec "$REAL" "$@"')
    site.restart()
    wait_until(lambda: site.status()["draining"])
    assert "the server is stopping" in site.refusal()
    holder.ask.end()
    assert site.server.process.wait(PATIENCE) == 0


def test_the_command_signals_only_a_server_that_can_restart(site: Site) -> None:
    (site.home / "serve").write_text("echo; read -r line")
    older, other = site.start("outboard", "serve", executable="/bin/sh"), site.start("sh", "serve")
    assert older.stdout.readline() and other.stdout.readline()
    assert_one_line(site.cli("restart", older.pid), "cannot restart in place")
    assert_one_line(site.cli("restart", other.pid), "is not an `outboard serve`")
    for words in (["0"], ["soon"], [older.pid, other.pid]):
        assert_one_line(site.cli("restart", *words), "give the process id", status=2)
    assert older.poll() is None and other.poll() is None


def test_the_command_finds_the_only_server(site: Site) -> None:
    alone = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*alone, "true"], check=False, capture_output=True).returncode != 0:
        pytest.skip("needs namespaces, to hide this machine's other servers")
    script = """for port in a b c; do
        "$0" restart 2>&1
        "$0" serve --listen 127.0.0.1:0 --driver "$1" --port-file $port >/dev/null 2>&1 &
        until [ -e $port ]; do sleep 0.01; done
    done"""
    none, one, two = site.finish(*alone, "sh", "-c", script, site.outboard, site.driver).stdout.splitlines()
    assert "runs no `outboard serve`" in none and "restarted as" in one and "2 servers run here" in two


def test_a_later_release_takes_over_and_its_workers_share_a_limit_with_the_old(site: Site) -> None:
    member, field = "{MEMBER(ob_account, end_reason)},", "static const ob_field session_fields[] = {"
    edits = WITH_RELEASE | {
        "server/core/accounting.h": ("    char spare[", "    char added[1000];\n    char spare["),
        "server/core/accounting.c": UNCHANGED,
        "supervisor/shared_layouts.c": (member, member + "{MEMBER(ob_account, added)},"),
        "supervisor/inheritance.c": (field, field + 'OB_FIELD("graces", NUMBER, ob_session, graces),'),
    }
    later = build_later_release(site.build_dir, site.home / "later", LATER, edits)
    site.install(site.outboard)
    site.add_key("ada", "--memory", "3G")
    site.begin()
    old, writer, release = Holder(site, "ada", GIB), Client(site), site.status()["server_version"]
    writer("put a 5 1")
    site.install(later)
    assert f"restarted as release {LATER}" in site.restart()
    new = Holder(site, "ada")
    assert new.ask("alloc(2 * GIB)") == OUT_OF_MEMORY and old.has_its_data() and Client(site)("get a") == 5
    assert [each["worker_version"] for each in site.sessions()] == [release, LATER]
    site.install(site.outboard)
    assert "their ob_account.added differs" in site.refusal()
    old.ask.end()
    assert isinstance(new.ask("alloc(2 * GIB)"), int)
    new.ask.end()
    wait_until(lambda: not site.sessions())
    assert f"restarted as release {release}" in site.restart()


def test_a_release_with_other_layouts_waits_for_the_children_to_end(site: Site) -> None:
    edits = WITH_RELEASE | {
        "server/core/accounting.h": ("worker_pid, client_pid;", "client_pid, worker_pid;"),
        "supervisor/shared_layouts.c": ("STORE_REVISION = ", "STORE_REVISION = 1 + "),
    }
    site.begin("--store-dir", site.home / "store")
    holder, writer = Holder(site), Client(site)
    writer("put a 5 1")
    site.install(build_later_release(site.build_dir, site.home / "later", LATER, edits))
    (process,) = store_process(site.server)
    assert f"its revision differs; first end its process, {process}," in site.refusal()
    os.kill(process, signal.SIGTERM)
    wait_until(lambda: site.logged("has stopped on a signal"))
    assert "their ob_account.worker_pid differs" in site.refusal() and holder.has_its_data()
    holder.ask.end()
    wait_until(lambda: not site.sessions())
    site.restart()
    assert site.status()["server_version"] == LATER and Client(site)("get a") == 5 and Holder(site).has_its_data()


def test_the_bequest_can_be_read_by_other_releases(site: Site) -> None:
    site.begin()
    site.install(
        "file=/proc/self/fd/$OUTBOARD_BEQUEST; cat $file >bequest; "
        + """
        sed 's/"version":1/"version":2/' bequest >$file; exec "$REAL" "$@" """
    )
    assert "is too old to take over" in site.refusal()
    layouts = json.loads((site.home / "bequest").read_text())["layouts"]
    for kind, released in json.loads(LAYOUTS.read_text()).items():
        moved = {name for name, place in released.items() if layouts[kind].get(name) != place}
        assert not moved, "servers could not be upgraded with their sessions; see docs/internals/restart.md"
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "src/server/core/accounting.h").read_text(), flags=re.S)
    members = re.findall(r"(\w+)(?:\[\w+\])*[,;]", header.partition(" ob_account {")[2].partition("char spare[")[0])
    assert members and {f"ob_account.{name}" for name in members} <= set(layouts["workers"])


TRAINING = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in sys.stdin:
    for _ in range(300):
        rows = torch.randn(64, 256).cuda()
        loss = (model(rows) - rows[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(loss.item().hex(), flush=True)
"""


@pytest.mark.gpu
def test_a_training_loop_ends_as_it_does_natively_across_two_restarts(any_site: Site) -> None:
    pytest.importorskip("torch")
    site, command = any_site, [sys.executable, "-c", TRAINING]
    inherited = {"PYTHONPATH": os.pathsep.join(sys.path)}
    native = site.start(*command, env=inherited)
    site.begin()
    remote = site.start(site.outboard, "run", "--", *site.launcher.foreign(*command), env=inherited)
    losses = []
    for turn in range(4):
        print(file=remote.stdin, flush=True)
        if turn in (1, 2):
            site.install(site.outboard)
            print(site.restart())
        losses.append(remote.stdout.readline())
        assert losses[-1], remote.stderr.read()
    assert site.sessions()[0]["memory_bytes"] > 0 and Holder(site).has_its_data()
    assert "".join(losses) == native.communicate("\n" * 4)[0]
    assert remote.communicate("")[0] == "" and remote.returncode == 0
