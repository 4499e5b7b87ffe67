"""`outboard serve`: its key, its announcement, its workers and its end."""

import os
import re
import signal
import socket
import stat
import tempfile
from pathlib import Path

import pytest
from cli_rig import GREETING, OTHER_KEY, VERDICT, assert_one_line, greeting, is_gone, wait_until


def test_makes_a_private_key_once(rig):
    first = rig.serve(umask=0)
    key = rig.key_file.read_text()
    assert len(bytes.fromhex(key)) == 32
    assert stat.S_IMODE(rig.key_file.stat().st_mode) == 0o600
    assert os.listdir(rig.key_file.parent) == ["key"]
    assert "new key" in first.log.read_text()
    assert "new key" not in rig.serve().log.read_text()
    assert rig.key_file.read_text() == key


def test_a_bad_key_file_is_named_and_kept(rig):
    (rig.home / "notes").write_text("my notes")
    assert_one_line(rig.cli("serve", "--listen", "127.0.0.1:0", "--key-file", "notes"), "notes", "key", status=2)
    assert (rig.home / "notes").read_text() == "my notes"


@pytest.mark.parametrize(
    ("folder_mode", "mode", "danger"),
    [
        (0o755, 0o600, None),
        (0o755, 0o644, "read"),
        (0o750, 0o640, "read"),
        (0o755, 0o602, "change"),
        (0o700, 0o666, None),
    ],
)
def test_both_ends_warn_of_keys_that_others_can_reach(rig, folder_mode, mode, danger):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # pytest's own folders are private
        key, key_list = Path(folder, "key"), Path(folder, "key.list")
        key.write_text(OTHER_KEY)
        key_list.write_text(f"[ada]\nkey = {'a1' * 32}\n")
        for path, wanted in [(key, mode), (key_list, mode), (key.parent, folder_mode)]:
            path.chmod(wanted)
        served = rig.serve("--key-file", key)
        ran = rig.cli("run", "--key-file", key, "echo", "ran")
    assert ran.stdout == "ran\n"
    warned = re.findall(r"other users can (\w+) (\S+), .*chmod 600", served.log.read_text() + ran.stderr)
    assert sorted(warned) == [(danger, str(path)) for path in (key, key, key_list) if danger]


def test_a_key_in_the_environment_needs_no_file(rig):
    rig.environment["OUTBOARD_KEY"] = OTHER_KEY
    rig.serve()
    assert rig.cli("run", "true").returncode == 0
    assert not rig.key_file.exists()


def run_printed_command(rig, command):
    assert command.endswith(" -- nvidia-smi")
    del rig.environment["OUTBOARD_SERVER"]
    path = {"PATH": f"{rig.outboard.parent}:{os.defpath}"}
    return rig.finish("sh", "-c", command.removesuffix("nvidia-smi") + "echo works", env=path).stdout


def test_the_command_printed_to_a_log_works_and_hides_the_key(rig):
    key_file = rig.home / "it's a $(key)"
    server = rig.serve("--key-file", key_file.name)
    command = server.process.stdout.readline().strip()
    assert key_file.read_text().strip() not in command + server.log.read_text()
    assert run_printed_command(rig, command) == "works\n"


def test_the_command_printed_to_a_terminal_needs_no_file(rig):
    screen, terminal = os.openpty()
    with open(screen) as output, open(terminal):
        rig.serve(stdout=terminal)
        command = output.readline().strip()
    rig.key_file.unlink()
    assert run_printed_command(rig, command) == "works\n"


@pytest.mark.parametrize(("arguments", "variables"), [("127.0.0.1:{}", ""), ("127.0.0.1", "{}")])
def test_a_port_in_use_is_named(rig, served, arguments, variables):
    environment = {"SCUDA_PORT": variables.format(served.port)}
    result = rig.cli("serve", "--listen", arguments.format(served.port), env=environment)
    assert_one_line(result, served.address, "in use", "--listen")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_stopping_leaves_no_worker(rig, number):
    served = rig.serve("--drain-timeout", "0")
    served.wait_until_idle()
    _, _, worker = rig.hold_session(served)
    (standby,) = wait_until(served.standbys)
    served.process.send_signal(number)
    assert served.process.wait() == (-number if number == signal.SIGKILL else 0)
    wait_until(lambda: is_gone(worker) and is_gone(standby), seconds=1)
    assert served.log.with_suffix(".port").exists() == (number == signal.SIGKILL)
    rig.serve("--listen", served.address)


def test_a_crashed_worker_touches_no_other(rig, served):
    victim, bystander = (rig.hold_session(served)[2] for _ in range(2))
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: f"worker {victim} died" in served.log.read_text())
    assert served.workers() == [bystander]
    assert rig.finish(rig.member).returncode == 0


def test_a_worker_is_confined_and_knows_no_key(rig):
    rig.environment["OUTBOARD_KEY"] = OTHER_KEY
    served = rig.serve(prefix=["sh", "-c", 'ulimit -s "$(ulimit -H -s)"; exec setarch -L "$@"', "sh"])
    served.wait_until_idle()
    worker = Path(f"/proc/{rig.hold_session(served)[2]}")
    assert OTHER_KEY.encode() not in (worker / "environ").read_bytes() + (worker / "cmdline").read_bytes()
    assert "NoNewPrivs:\t1" in (worker / "status").read_text()
    assert int((worker / "personality").read_text(), 16) == 0
    assert "Max stack size 8388608" in " ".join((worker / "limits").read_text().split())
    assert "libcuda" not in Path(f"/proc/{served.process.pid}/maps").read_text()


def test_a_server_inside_outboard_run_does_not_serve_the_shim(rig, served):
    search_path = {"LD_LIBRARY_PATH": str(rig.driver.parent)}
    inner = rig.serve("--driver", "libcuda.so.1", prefix=[rig.outboard, "run", "--"], env=search_path)
    inner.wait_until_idle()
    assert "test driver" in inner.log.read_text()
    environment = Path(f"/proc/{rig.hold_session(inner)[2]}/environ").read_text()
    assert "lib/outboard" not in environment
    assert "OUTBOARD_" not in environment.replace("OUTBOARD_SETTINGS=/dev/null", "")


def test_the_shim_is_refused_as_a_driver(rig):
    result = rig.cli("serve", "--listen", "127.0.0.1:0", "--driver", rig.build_dir / "lib/outboard/libcuda.so.1")
    assert_one_line(result, "own client", status=2)


def test_another_version_is_told_ours(served):
    with served.connect() as client:
        client.sendall(greeting(version=1))
        assert GREETING.unpack(client.recv(GREETING.size, socket.MSG_WAITALL))[:2] == (b"OUTBOARD", 2)
        assert client.recv(1) == b""


@pytest.mark.parametrize("request_number", [1, 2, 3, 4, 5, 999])
def test_every_request_needs_a_proof(served, request_number):
    with served.connect() as client, client.makefile("rb") as answers:
        client.sendall(greeting(request=request_number) + bytes(32))
        assert VERDICT.unpack(answers.read()[GREETING.size :]) == (2, bytes(380), bytes(32))
    assert served.workers() == []
