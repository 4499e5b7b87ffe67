"""unix:// from the command line: a socket path for meeting, then shared memory."""

import os
import signal
import socket
import tempfile
from pathlib import Path

import pytest
from cli_rig import OTHER_KEY, assert_one_line, wait_until
from launchers import ThroughOutboard, environment_for

# Root would otherwise pass every check of a file's mode.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


@pytest.fixture
def path():
    """Not under tmp_path, whose name may be too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "the gpu.sock"


@pytest.fixture
def remote(build_dir, on_gpu, tmp_path, path):
    with ThroughOutboard(build_dir, on_gpu, tmp_path, listen=f"unix://{path}") as launcher:
        yield launcher


def serve(rig, path, **options):
    served = rig.serve("--listen", f"unix://{path}", **options)
    rig.environment["OUTBOARD_SERVER"] = f"unix://{path}"
    served.wait_until_idle()
    return served


def test_the_example(remote, build_dir):
    assert "16384 of 16384 results are right" in remote.check(build_dir / "examples/saxpy")
    assert remote.report["round_trips"] > 0


@pytest.mark.parametrize(
    "name",
    [
        "pageable_copies_of_many_sizes",
        "pinned_copies_of_many_sizes",
        "threads_work_side_by_side",
        "a_waiting_thread_stalls_no_other",
        "a_host_and_a_running_kernel_talk_through_pinned_memory",
        "a_fault_is_sticky",
        "a_forked_child_is_refused_and_disturbs_nothing",
        "signals_do_not_cut_waits_short",
        "exit_with_work_in_flight",
    ],
)
def test_contract(remote, build_dir, name):
    assert remote.check(build_dir / "tests/contract/contract", name, env=environment_for(name)) == "ok\n"


def test_nvidia_smi(rig, path):
    program = path.with_name("nvidia-smi")
    program.write_text("#!/bin/sh\nseq 500000; exit 6\n")
    program.chmod(0o755)
    serve(rig, path, env={"PATH": f"{path.parent}:{os.defpath}"})
    result = rig.cli("run", "nvidia-smi")
    assert (result.returncode, result.stderr) == (6, "")
    assert result.stdout == "".join(f"{number}\n" for number in range(1, 500001))


def test_one_server_takes_tcp_and_unix_and_a_session_is_in_shared_memory(rig, path):
    served = rig.serve("--listen", f"127.0.0.1:0,unix://{path}")
    served.wait_until_idle()
    for address, is_shared in [(served.address, False), (f" UNIX://{path}\r\n", True)]:
        _, member, _ = rig.hold_session(served, env={"OUTBOARD_SERVER": address})
        assert ("outboard-rings" in Path(f"/proc/{member}/maps").read_text()) == is_shared


def test_a_killed_client_frees_its_worker_without_outboard_run(rig, path):
    served = serve(rig, path)
    process, _, _ = rig.hold_session(served)
    process.kill()
    wait_until(lambda: not served.workers(), seconds=1)


def test_a_death_is_reported_though_a_child_holds_the_socket(rig, path):
    served = serve(rig, path)
    _, member, _ = rig.hold_session(served, "fork", prefix=[rig.outboard, "run", "--"])
    os.kill(member, signal.SIGKILL)
    wait_until(lambda: not served.workers(), seconds=1)


def test_a_killed_worker_ends_its_client_at_once(rig, path):
    served = serve(rig, path)
    contract = rig.build_dir / "tests/contract/contract"
    client = rig.start(rig.outboard, "run", contract, "steps_that_read_a_pinned_result", env={"STEPS": "100000000"})
    maps = Path(f"/proc/{client.pid}/maps")
    wait_until(lambda: "outboard-rings" in maps.read_text() and len(served.workers()) == 1)
    os.kill(served.workers()[0], signal.SIGKILL)
    assert client.wait(5) != 0  # one that took it for a cut would wait for minutes
    assert f"unix://{path}" in client.stderr.readline()


def test_a_wrong_key_is_refused(rig, path):
    serve(rig, path)
    assert_one_line(rig.cli("run", "true", env={"OUTBOARD_KEY": OTHER_KEY}), "wrong key", str(path))


def test_the_socket_is_open_to_every_user_and_goes_with_the_server(rig, path):
    served = serve(rig, path, umask=0o077)
    assert path.stat().st_mode & 0o777 == 0o666
    served.process.send_signal(signal.SIGINT)
    assert served.process.wait() == 0
    assert not path.exists()
    assert_one_line(rig.cli("run", "true"), str(path), "No such file", "start `outboard serve`")


def test_a_stale_socket_is_named_by_a_client_and_replaced_by_a_server(rig, path):
    killed = serve(rig, path).process
    killed.kill()
    killed.wait()
    assert_one_line(rig.cli("run", "true"), str(path), "stale")
    serve(rig, path)
    assert rig.cli("run", "true").returncode == 0


def test_a_live_socket_is_left_alone(rig, path):
    serve(rig, path)
    assert_one_line(rig.cli("serve", "--listen", f"unix://{path}"), str(path), "stop the server")
    assert rig.cli("run", "true").returncode == 0


def test_another_file_is_left_alone(rig, path):
    path.write_text("precious")
    assert_one_line(rig.cli("serve", "--listen", f"unix://{path}"), str(path), "not a socket")
    assert_one_line(rig.cli("run", "--server", f"unix://{path}", "true"), str(path), "not a socket")
    assert path.read_text() == "precious"


def test_a_missing_folder_is_named(rig, path):
    assert_one_line(rig.cli("serve", "--listen", f"unix://{path}/gpu"), str(path), "make its folder")


def test_the_longest_path_works(rig, path):
    serve(rig, str(path).ljust(107, "x"))
    assert rig.cli("run", "true").returncode == 0


@pytest.mark.parametrize(
    ("text", "phrase"),
    [("/" + "x" * 107, "at most 107"), ("/" + "x" * 5000, "at most 107"), ("gpu.sock", "full path"), ("", "/PATH")],
    ids=["long", "very long", "relative", "empty"],
)
def test_a_bad_path_is_refused(rig, text, phrase):
    key = {"OUTBOARD_KEY": OTHER_KEY}
    assert_one_line(rig.cli("serve", "--listen", f"unix://{text}", env=key), phrase, status=2)
    assert_one_line(rig.cli("run", "--server", f"unix://{text}", "true", env=key), phrase, status=2)


def test_no_permission_is_named(rig, path):
    def attempt(*arguments):
        return rig.finish(*UNPRIVILEGED, rig.outboard, *arguments, env={"OUTBOARD_KEY": OTHER_KEY})

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        path.chmod(0o400)
        assert_one_line(attempt("run", "--server", f"unix://{path}", "true"), str(path), "needs permission")
    path.parent.chmod(0o500)
    assert_one_line(attempt("serve", "--listen", f"unix://{path}2"), str(path), "needs permission")
