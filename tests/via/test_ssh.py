"""`--via ssh` against a real sshd on loopback."""

import hashlib
import os
import pty
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from via_rig import assert_one_line, find_program, free_port, is_listening, step, wait_until, write_program

pytestmark = pytest.mark.integration

SSHD_CONFIG = """
ListenAddress 127.0.0.1:{port}
HostKey {keys}/host
AuthorizedKeysFile {keys}/user.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
AllowTcpForwarding local
PermitOpen 127.0.0.1:{port}
PermitUserRC no
SetEnv HOME={far} "PATH={far}/bin:/usr/bin:/bin" {mark}
"""
SSH_CONFIG = """
Host box
  HostName 127.0.0.1
  Port {port}
  IdentityFile {keys}/user
  IdentitiesOnly yes
  UserKnownHostsFile {keys}/known
  KexAlgorithms curve25519-sha256
  RequestTTY force
  RemoteCommand tmux
"""


@pytest.fixture
def box(via):
    """The home folder of ssh://box, which the rig's commands go to unless told otherwise."""
    sshd, far, keys, port = find_program("sshd"), via.home / "far", via.home / "keys", free_port()
    (far / "bin").mkdir(parents=True)
    keys.mkdir()
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name], check=True)
    (keys / "known").write_text(f"[127.0.0.1]:{port} {(keys / 'host.pub').read_text()}")
    (keys / "sshd").write_text(SSHD_CONFIG.format(port=port, keys=keys, far=far, mark=via.mark))
    (keys / "ssh").write_text(SSH_CONFIG.format(port=port, keys=keys))
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # its service would make this
    via.environment |= {"OUTBOARD_VIA": "ssh://box", "OUTBOARD_VIA_OPTIONS": f"-F '{keys}/ssh'"}
    with subprocess.Popen([sshd, "-D", "-f", keys / "sshd", "-E", keys / "log"]) as daemon:
        try:
            wait_until(lambda: is_listening(port))
            yield far
        finally:
            daemon.terminate()


def test_nvidia_smi_runs_on_a_bare_machine_and_the_copy_is_made_once(via, box):
    write_program(box / "bin/nvidia-smi", 'echo "far away $*"')
    (box / ".bashrc").write_text("printf 'a greeting with no line end'\n")
    installed = via.home / "it's installed"
    for part in ("bin", "lib/outboard"):
        (installed / part).mkdir(parents=True)
    shutil.copy(via.outboard, installed / "bin")
    for library in ("lib/outboard/libcuda.so.1", "lib/outboard/liboutboard_cupti.so"):
        (installed / library).symlink_to(via.build_dir / library)
    shutil.copytree(via.build_dir / "lib/outboard/bin", installed / "lib/outboard/bin")
    program = via.outboard.read_bytes()
    copy = box / f".cache/outboard-via/outboard-{hashlib.sha256(program).hexdigest()}"

    def copies():
        result = via.finish(installed / "bin/outboard", "run", "--via", "SSH://box/", "--", "nvidia-smi", "-L")
        assert (result.returncode, result.stdout) == (0, "far away -L\n"), result.stderr
        via.assert_nothing_is_left()
        assert list(copy.parent.iterdir()) == [copy] and copy.read_bytes() == program
        return result.stderr != ""

    assert copies()
    assert not copies()
    copy.write_bytes(program[:-1] + b"!")
    assert copies()


def test_the_server_needs_only_glibc(plain_build):
    listed = subprocess.run(["ldd", plain_build / "bin/outboard"], capture_output=True, text=True, check=True).stdout
    needed = {line.split(".so")[0].strip() for line in listed.splitlines() if "=>" in line}
    assert needed <= {"libc", "libm", "libdl", "libpthread", "librt"}


def test_a_direct_session_has_a_fresh_unwritten_key_and_outlives_ssh(via, box):
    client, address, key = via.client("--via-grace", "0.1")
    assert not via.port_is_tunnel(address)
    assert not any(key.encode() in Path(f"/proc/{pid}/cmdline").read_bytes() for pid in via.running())
    assert not any(key.encode() in file.read_bytes() for file in via.home.rglob("*") if file.is_file())
    via.kill("ssh")
    assert step(client) == "ok"
    assert client.communicate()[0] == ""
    via.assert_nothing_is_left()
    assert via.cli("run", "printenv", "OUTBOARD_KEY").stdout.strip() not in ("", key)


def test_a_tunnelled_session_survives_the_death_of_ssh(via, box):
    client, address, _ = via.client("--via-tunnel")
    assert via.port_is_tunnel(address)
    for _ in range(2):
        via.kill("ssh")
        assert step(client) == "ok"
    client.communicate()
    assert client.returncode == 0
    via.assert_nothing_is_left()


def test_a_tunnel_that_falls_silent_is_dialled_again(via, box):
    client, *_ = via.client("--via-tunnel")
    via.kill("ssh", signal.SIGSTOP)
    assert step(client) == "ok"
    client.communicate()
    via.assert_nothing_is_left()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_when_the_whole_job_is_signalled(via, box, number):
    client, *_ = via.client("--via-tunnel", start_new_session=True)
    os.killpg(client.pid, number)
    assert client.wait() == -number
    via.assert_nothing_is_left()


def test_a_direct_session_keeps_the_server_past_the_grace_when_ssh_cannot_return(via, box):
    client, *_ = via.client("--via-grace", "0.1")
    key = (via.home / "keys/user").rename(via.home / "away")
    via.kill("ssh")
    time.sleep(2.5)  # the host looks every 2 seconds
    assert step(client) == "ok"
    key.rename(via.home / "keys/user")  # The server may leave before it is asked to, which only a login can find out.
    client.communicate()
    via.assert_nothing_is_left()


def test_the_server_ends_with_its_job_though_ssh_cannot_return(via, box):
    client, *_ = via.client()
    (via.home / "keys/user").unlink()
    via.kill("ssh")
    client.communicate()
    via.assert_nothing_is_left()


def test_a_tunnelled_session_waits_for_a_login_and_says_so(via, box):
    client, *_ = via.client("--via-tunnel")
    key = (via.home / "keys/user").rename(via.home / "away")
    via.kill("ssh")
    while "cannot log in to box again without asking" not in (line := client.stderr.readline()):
        assert line
    key.rename(via.home / "keys/user")
    assert step(client) == "ok"
    client.communicate()
    via.assert_nothing_is_left()


def test_the_server_leaves_after_the_grace_when_the_client_machine_vanishes(via, box):
    client, *_ = via.client("--via-tunnel", "--via-grace", "0.2")
    for name in ("outboard-via", "outboard-watch"):
        via.kill(name)
    client.kill()
    via.assert_nothing_is_left()


def test_a_daemon_keeps_the_server_but_not_the_output(via, box):
    os.mkfifo(via.home / "hold")
    script = f"mkfifo pid; {via.member} hold <>hold >pid 2>&- & read line <pid; echo $line"
    daemon = int(via.cli("run", "--via-tunnel", "sh", "-c", script).stdout)
    variables = dict(each.split("=", 1) for each in Path(f"/proc/{daemon}/environ").read_text().split("\0") if each)
    assert via.cli("run", "true", env=variables | {"OUTBOARD_VIA": ""}).returncode == 0
    os.kill(daemon, signal.SIGKILL)
    via.assert_nothing_is_left()


def test_the_job_is_told_when_the_server_has_gone_during_a_cut(via, box):
    client, *_ = via.client("--via-tunnel")
    via.kill("outboard-host")
    assert step(client) == "failed"
    assert "the server on box has stopped" in client.communicate()[1]
    via.assert_nothing_is_left()


def test_ssh_can_ask_at_the_terminal_and_ctrl_c_there_spares_it(via, box):
    (via.home / "keys/known").unlink()
    master, terminal = pty.openpty()
    script = f"trap : INT; echo ready; read line; {via.member} && echo joined; read line; read line"
    process = via.start("setsid", "--ctty", via.outboard, "run", "--via-tunnel", "sh", "-c", script, stdin=terminal)
    said = b""
    while b"(yes/no" not in said:
        said += os.read(master, 4096)
    os.write(master, b"yes\n")
    assert process.stdout.readline() == "ready\n"
    before = via.running("ssh")
    os.write(master, b"\x03\n")
    assert process.stdout.readline() == "joined\n"
    assert via.running("ssh") == before != {}
    process.kill()
    via.assert_nothing_is_left()
    os.close(master)
    os.close(terminal)


def test_failures_at_the_far_end_are_explained(via, box):
    def fails(*options, phrase):
        result = via.cli("run", *options, "true")
        assert result.returncode == 1 and phrase in result.stderr, result.stderr
        via.assert_nothing_is_left()

    write_program(box / "bin/head", '/usr/bin/head "$@" | tr a b')
    fails(phrase="cannot save a whole copy of the server")
    assert not list((box / ".cache/outboard-via").iterdir())
    (box / "bin/head").unlink()
    fails("--via-serve", "--lanes '$(touch made); `touch made`'", phrase='--lanes is "$(touch made); `touch made`"')
    assert not list(via.home.rglob("made"))
    fails("--via-serve", "--driver /none", phrase="no GPU on the server")
    fails("--via", f"ssh://box:{free_port()}", phrase="Connection refused")
    write_program(box / "bin/uname", "echo Linux riscv64")
    fails(phrase="box is Linux riscv64, but this Outboard is for Linux")
    (box / "bin/outboard").symlink_to(via.outboard)
    assert via.cli("run", via.member).returncode == 0


@pytest.mark.parametrize(
    "options",
    [
        *(
            ["--via", f"ssh://{host}"]
            for host in ["", "-V", "me@-V", "-l@box", "a b", "a;b", "$(id)@box", "a/b", "a:x"]
        ),
        ["--via", "box"],
        ["--via", "slurm://box"],
        ["--via", "slurm", "--via-options", "--label"],
        ["--via", "slurm", "--via-options", "'open"],
        ["--via", "slurm", "--via-gpus", "many"],
        ["--via", "slurm", "--server", "box"],
        ["--via", "kubernetes", "--via-image", 'a", "b'],
    ],
    ids=" ".join,
)
def test_bad_options_are_refused_before_anything_runs(via, options):
    assert_one_line(via.cli("run", *options, "true", env={"PATH": "/nonexistent"}), "--via", status=2)


def test_a_jump_host_and_a_shared_connection_are_honoured(via, box):
    config = via.home / "keys/ssh"
    jump = config.read_text().replace("box", "gate").replace("RemoteCommand tmux", "")
    config.write_text(f"{config.read_text()}  ProxyJump gate\n  ControlMaster auto\n  ControlPath shared\n{jump}")
    client, address, _ = via.client()
    assert via.port_is_tunnel(address)
    client.communicate()
    via.assert_nothing_is_left()

    shared = via.start("ssh", "-F", config, "-N", "-oRemoteCommand=none", "box")
    wait_until((via.home / "shared").exists)
    (via.home / "keys/user").unlink()  # so only the shared connection can get in
    before = via.running()
    client, *_ = via.client()
    client.kill()
    wait_until(lambda: via.running() == before)
    assert shared.poll() is None
