"""`--via slurm` against a real one-node Slurm on loopback. Its two GPUs are stand-in device files."""

import contextlib
import getpass
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from via_rig import assert_one_line, find_program, free_port, step, wait_until

pytestmark = pytest.mark.integration

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:2
PartitionName=gpu Nodes=node Default=YES State=UP
"""


@pytest.fixture
def slurm(via):
    """Returns a function that runs one of Slurm's commands."""
    munged, slurmctld, slurmd, _ = map(find_program, ["munged", "slurmctld", "slurmd", "srun"])
    if os.geteuid() != 0:
        pytest.skip("slurmd needs root")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short enough for sockets
        values = {"host": socket.gethostname().split(".")[0], "user": getpass.getuser(), "folder": folder}
        (folder / "slurm.conf").write_text(CONFIG.format(ports=[free_port(), free_port()], **values))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "key").write_bytes(os.urandom(64))
        via.environment["SLURM_CONF"] = str(folder / "slurm.conf")
        environment = {"SLURM_CONF": via.environment["SLURM_CONF"]}

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command, env=environment))
            stack.callback(daemon.kill)

        def ask(*command):
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout.strip()

        files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        start(munged, "--foreground", "--force", *(f"--{flag}={folder / name}" for flag, name in files.items()))
        wait_until((folder / "munge").exists)
        start(slurmctld, "-D", "-i")
        wait_until(lambda: "UP" in ask("scontrol", "ping"))
        start(slurmd, "-D", "-N", "node")
        wait_until(lambda: ask("sinfo", "--noheader", "--format=%t") == "idle")
        stack.callback(ask, "scancel", "--partition=gpu")
        yield ask


def test_a_job_is_queued_serves_and_ends_with_its_client(via, slurm):
    def jobs():
        return sorted(
            slurm("squeue", "--noheader", "--format=%j %T %b").replace("gres/", "").replace("gres:", "").splitlines()
        )

    via.environment |= {"OUTBOARD_VIA": "slurm", "OUTBOARD_TEST_DEVICES": "2"}
    direct, address, _ = via.client("--via-options", "--job-name 'my; job' --gres gpu:1 --time=5")
    assert not via.port_is_tunnel(address)
    assert jobs() == ["my; job RUNNING gpu:1"]
    tunnelled, *_ = via.client("--via-tunnel")
    assert step(direct) == step(tunnelled) == "ok"

    # Both GPUs are taken, so a third waits; Ctrl-C takes it off the queue.
    waiting = via.start(via.outboard, "run", "true")
    assert "queued and waiting for resources" in waiting.stderr.readline()
    waiting.send_signal(signal.SIGINT)
    wait_until(lambda: len(jobs()) == 2)

    direct.kill()
    wait_until(lambda: len(jobs()) == 1)
    slurm("scancel", "--name=outboard")
    wait_until(lambda: not jobs())
    assert step(tunnelled) == "failed"
    assert "the server on the Slurm node has stopped" in tunnelled.communicate()[1]
    via.assert_nothing_is_left()

    refused = via.cli("run", "--via-options", "--partition none", "true")
    assert refused.returncode == 1 and "invalid partition" in refused.stderr.lower()


@pytest.mark.parametrize("path", [[], ["--via-tunnel"]])
def test_a_job_with_a_standby_outlasts_its_allocation(via, slurm, path):
    client, _, _ = via.client("--via", "slurm", *via.start_standby(on_gpu=False), *path)
    slurm("scancel", "--name=outboard")
    wait_until(lambda: not slurm("squeue", "--noheader"))
    assert step(client) == "ok", client.communicate()[1]
    assert "the session has moved" in client.communicate()[1] and client.returncode == 0
    via.assert_nothing_is_left()


def test_variables_for_the_users_own_steps_do_not_reach_srun(via, slurm):
    meant = {"LABELIO": "1", "STDINMODE": "none", "STDOUTMODE": "out", "STDERRMODE": "err", "SRUN_MULTI": "1"}
    meant |= {"NTASKS": "3", "NNODES": "2", "NTASKS_PER_GPU": "2", "DISTRIBUTION": "arbitrary", "HOSTFILE": "none"}
    meant |= {"EXPORT_ENV": "NONE", "SIGNAL": "KILL@600", "BCAST": "copy", "TIMELIMIT": "7"}
    variables = {f"SLURM_{name}": value for name, value in meant.items()}
    script = f"{via.member} && printenv SLURM_LABELIO && squeue --noheader --format=%l"
    result = via.cli("run", "--via", "slurm", "sh", "-c", script, env=variables)
    assert (result.returncode, result.stdout.split()[-2:]) == (0, ["1", "7:00"]), result.stderr
    assert (via.home / ".cache/outboard-via").is_dir()
    assert not any((via.home / name).exists() for name in ("out", "err", "copy"))
    via.assert_nothing_is_left()


@pytest.mark.parametrize("option", ["-l", "-vl", "--lab", "--out=x", "-uox", "--inp none", "--pty", "--multi-prog"])
def test_options_that_take_the_steps_stdio_are_refused_however_they_are_spelt(via, option):
    assert_one_line(via.cli("run", "--via", "slurm", f"--via-options={option}", "true"), "drop it", status=2)
