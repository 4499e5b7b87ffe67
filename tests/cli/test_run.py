"""`outboard run`: the command behaves as it does alone, and its sessions end with it."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from cli_rig import assert_one_line, is_gone, process_fields, wait_until

# Reports signals as they come. SIGRTMIN is queued rather than merged, so a second delivery would show.
SIGNAL_REPORTER = """
import os, signal
awaited = {signal.SIGINT, signal.SIGTERM, signal.SIGRTMIN, signal.SIGRTMAX}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print(os.getpid(), flush=True)
while (number := signal.sigwait(awaited)) != signal.SIGRTMAX:
    print(int(number), flush=True)
"""


@pytest.fixture(params=[[], ["--report", "report.json"]], ids=["in place", "as parent"])
def run(request, rig, served):
    return [rig.outboard, "run", *request.param, "--"]


def test_arguments_stdio_and_exit_status_pass_through(rig, run):
    script = 'cat; printf "[%s]" "$@"; echo problem >&2; exit 42'
    result = rig.finish(*run, "sh", "-c", script, "sh", "a b", "", "--server", "$(id)", stdin_text="input")
    assert (result.returncode, result.stdout, result.stderr) == (42, "input[a b][][--server][$(id)]", "problem\n")


@pytest.mark.parametrize("command", [["grep", "^Sig[BI]", "/proc/self/status"], ["ls", "/proc/self/fd"]])
def test_inherited_signal_state_and_descriptors_are_untouched(rig, run, command):
    def disturb():
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.close(0)

    alone, through = (rig.finish(*prefix, *command, preexec_fn=disturb) for prefix in ([], run))
    assert (through.returncode, through.stdout) == (0, alone.stdout)


def test_the_command_finds_no_child_that_it_did_not_start(rig, run):
    assert "ChildProcessError" in rig.finish(*run, sys.executable, "-c", "import os; os.wait()").stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL, signal.SIGPIPE])
def test_death_by_signal_is_death_by_that_signal(rig, run, number):
    assert rig.finish(*run, "sh", "-c", f"kill -{int(number)} $$").returncode == -number


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_is_delivered_once(rig, run, send):
    process = rig.start(*run, sys.executable, "-c", SIGNAL_REPORTER, start_new_session=True)
    process.stdout.readline()
    for number in [signal.SIGINT, signal.SIGTERM, signal.SIGRTMIN] * 5:
        send(process.pid, number)
        assert int(process.stdout.readline()) == number
    process.send_signal(signal.SIGRTMAX)
    assert process.stdout.read() == ""


def test_killing_outboard_run_kills_the_command(rig, run):
    process = rig.start(*run, sys.executable, "-c", SIGNAL_REPORTER)
    command = int(process.stdout.readline())
    process.kill()
    wait_until(lambda: is_gone(command))


def test_job_control_stops_and_continues_it(rig, run):
    process = rig.start(*run, "sh", "-c", "echo $$; exec cat", preexec_fn=os.setpgrp)
    command = int(process.stdout.readline())
    for _ in range(3):
        os.killpg(process.pid, signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        wait_until(lambda: process_fields(command)[0] == "T")
        os.killpg(process.pid, signal.SIGCONT)
        print("again", file=process.stdin, flush=True)
        assert process.stdout.readline() == "again\n"


@pytest.mark.parametrize(("command", "status"), [("no-such-command", 127), ("/dev/null", 126)])
def test_a_command_that_cannot_run_exits_as_in_a_shell(rig, run, command, status):
    assert_one_line(rig.finish(*run, command), command, status=status)


@pytest.mark.parametrize("obstacle", ["none", "forked child", "stopped worker", "killed group"])
def test_a_killed_client_frees_its_worker_within_a_second(rig, served, run, obstacle):
    steps = ["fork"] if obstacle == "forked child" else []
    _, _, bystander = rig.hold_session(served, prefix=run)
    process, member, worker = rig.hold_session(served, *steps, prefix=run, start_new_session=True)
    if obstacle in ("stopped worker", "killed group"):
        os.kill(worker, signal.SIGSTOP)
    os.kill(-process.pid if obstacle == "killed group" else member, signal.SIGKILL)
    wait_until(lambda: served.workers() == [bystander], seconds=1)


def test_exec_frees_the_worker(rig, served, run):
    process = rig.start(*run, rig.member, "fork", "exec")
    assert process.stdout.readline() == "executed\n"
    wait_until(lambda: not served.workers(), seconds=1)
    assert process.poll() is None


def test_a_worker_stuck_in_the_driver_ends_even_without_outboard_run(rig):
    flag = rig.home / "stuck"
    driver = rig.build_dir / "tests/cli/libcli_stuck_driver.so"
    served = rig.serve("--driver", driver, env={"OUTBOARD_TEST_STUCK": str(flag)})
    served.wait_until_idle()
    flag.touch()
    process, _, _ = rig.hold_session(served)
    process.kill()
    wait_until(lambda: not served.workers(), seconds=1)


def test_a_daemon_keeps_its_session_and_opens_more_after_the_command_has_ended(rig, served, run):
    script = 'exec 3<&0; mkfifo ready; ("$0" hold >ready <&3; "$0" && echo joined) & head -n 1 ready'
    process = rig.start(*run, "sh", "-c", script, rig.member)
    assert process.wait() == 0
    assert not is_gone(int(process.stdout.readline()))
    assert len(served.workers()) == 1
    process.stdin.close()
    assert process.stdout.read() == "joined\n"


def test_the_monitor_leaves_with_the_job(rig, run):
    job = rig.finish(*run, "sh", "-c", '"$0" && echo $OUTBOARD_JOB', rig.member).stdout.strip()
    assert job.startswith("outboard-job-")
    wait_until(lambda: job not in Path("/proc/net/unix").read_text(errors="replace"))


def test_the_shims_come_first_and_the_rest_is_kept(rig, served):
    show = ["run", "sh", "-c", 'echo "$LD_LIBRARY_PATH $PATH"']
    shims = rig.build_dir.resolve() / "lib/outboard"
    assert rig.cli(*show, env={"LD_LIBRARY_PATH": "/a:/b"}).stdout == f"{shims}:/a:/b {shims}/bin:{os.defpath}\n"
    assert rig.cli(*show, env={"LD_LIBRARY_PATH": ""}).stdout.startswith(f"{shims} ")


def test_an_installation_without_the_shim_refuses_to_run(rig, served):
    (rig.home / "bin").mkdir()
    copy = shutil.copy(rig.outboard, rig.home / "bin")
    assert_one_line(rig.finish(copy, "run", "echo", "ran"), "libcuda.so.1")


def test_the_report_adds_up_every_process_even_a_killed_one(rig, served):
    script = 'cd /; "$0" cuA:1 cuB:2; "$0" cuB:4 \'odd"\\name:8\' die; "$0" cuA:16; exit 3'
    assert rig.cli("run", "--report", "report.json", "sh", "-c", script, rig.member).returncode == 3
    assert json.loads((rig.home / "report.json").read_text()) == {
        "calls": 310,
        "round_trips": 31,
        "bytes_sent": 3100,
        "bytes_received": 31000,
        "wait_seconds": 0.031,
        "stream_round_trips": 0,
        "gpu_seconds": 0,
        "network_seconds": 0,
        "transfer_seconds": 0,
        "places": [],
        "round_trips_by_function": {"cuA": 17, 'odd"\\name': 8, "cuB": 6},
    }


def test_a_report_to_stdout_follows_the_output(rig, served):
    rig.finish("sh", "-c", '"$0" run --report /dev/stdout echo first >output', rig.outboard)
    first, report = (rig.home / "output").read_text().split("\n", 1)
    assert (first, json.loads(report)["calls"]) == ("first", 0)


@pytest.mark.parametrize(("path", "status"), [("missing/report", 1), (".", 1), (".config/outboard/key", 2)])
def test_a_bad_report_path_is_refused_before_the_command_runs(rig, served, path, status):
    key = rig.key_file.read_text()
    assert_one_line(rig.cli("run", "--report", path, "echo", "ran"), path, status=status)
    assert rig.key_file.read_text() == key


def test_a_report_that_could_not_be_written_is_a_failure(rig, served):
    assert_one_line(rig.cli("run", "--report", "/dev/full", "true"), "No space")
