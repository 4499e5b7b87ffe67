"""With a script in the place of ssh, so that both ends also run under sanitizers, and on a GPU machine with no sshd."""

import contextlib
import json
import os
import signal
import time

import pytest
from cli_rig import children
from via_rig import step, wait_until, write_program

SSH = """[ "$1" != -G ] || { printf 'user me\\nhostname 127.0.0.1\\n'; exit; }
for command; do :; done
unset SSH_CONNECTION
exec sh -c "$command"
"""


@pytest.fixture
def local(any_via):
    write_program(any_via.home / "ssh", SSH)
    any_via.environment |= {"PATH": f"{any_via.home}:{any_via.environment['PATH']}", "OUTBOARD_VIA": "ssh://box"}
    return any_via


@pytest.mark.parametrize(("options", "path"), [([], "directly"), (["--via-tunnel"], "through the tunnel")])
def test_doctor_copies_through_a_server_of_its_own(local, options, path):
    result = local.cli("doctor", "--json", *options)
    print(result.stdout, result.stderr)
    checks = {each["check"]: each for each in json.loads(result.stdout)["checks"]}
    assert path in checks["via"]["detail"]
    assert checks["gpu"]["status"] == "ok" and checks["bandwidth"]["download_bytes_per_second"] > 0
    local.assert_nothing_is_left()


def test_a_killed_command_leaves_nothing(local):
    process = local.start(local.outboard, "run", "--via-tunnel", local.member, "hold")
    os.kill(int(process.stdout.readline()), signal.SIGKILL)
    assert process.stderr.read().startswith("outboard: copying the server to box")
    local.assert_nothing_is_left()


def test_its_server_can_restart_and_still_ends_with_the_job(local):
    client, _, _ = local.client("--via-tunnel")
    (server,) = children(*local.running("outboard-host"))
    assert "1 session goes on" in local.cli("restart", server).stderr
    assert step(client) == "ok"
    client.communicate()
    local.assert_nothing_is_left()


@pytest.mark.parametrize("path", [[], ["--via-tunnel"]])
def test_sigterm_moves_a_job_that_has_a_standby(local, on_gpu, path):
    client, _, _ = local.client(*local.start_standby(on_gpu), *path)
    local.kill("outboard-host", signal.SIGTERM)
    wait_until(lambda: not local.running("outboard-host"))
    assert step(client) == "ok"
    said = client.communicate()[1]
    assert "the session has moved" in said and "has stopped: Terminated" in said and client.returncode == 0
    local.assert_nothing_is_left()


@pytest.mark.gpu
def test_nvidia_smi_lists_the_gpu(local):
    result = local.cli("run", "nvidia-smi", "-L")
    assert (result.returncode, result.stdout[:6]) == (0, "GPU 0:"), result.stderr
    local.assert_nothing_is_left()


@pytest.fixture
def outage(local, plain_build, on_gpu):
    """Makes a context in which ssh cannot connect. It yields a function that moves both ends' clocks on."""
    if local.build_dir != plain_build or on_gpu:
        pytest.skip("preloads a clock, which sanitizers and a real driver do not allow")
    clock, down = local.home / "figures/clock", local.home / "down"
    clock.parent.mkdir()
    clock.write_bytes(bytes(8))
    local.environment["LD_PRELOAD"] = str(plain_build / "tests/cli/libcli_late_clock.so")
    local.environment["OUTBOARD_TEST_GPU_FIGURES"] = str(clock.parent)
    relaying = SSH.replace('exec sh -c "$command"', 'cat | sh -c "$command" | cat')  # so that there is a path to cut
    write_program(local.home / "ssh", f"[ ! -e {down} ] || exit 255\n{relaying}")

    def let_pass(hours):
        time.sleep(1)  # until all have noticed the cut
        with clock.open("r+b") as file:
            file.write((hours * 3600).to_bytes(8, "little"))
        time.sleep(2.5)  # both ends look every 2 seconds

    @contextlib.contextmanager
    def cut():
        down.touch()
        (carrier,) = children(*local.running("outboard-via"))
        for pid in [*children(carrier), carrier]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        yield let_pass
        down.unlink()

    return cut


def test_by_default_a_session_outlasts_a_night_away(local, outage):
    client, address, key = local.client("--via-tunnel")
    with outage() as let_pass:
        let_pass(hours=23)
    assert step(client) == "ok"
    shown = local.cli("status", "--json", env={"OUTBOARD_SERVER": address, "OUTBOARD_KEY": key})
    assert json.loads(shown.stdout)["sessions"][0]["age_seconds"] >= 23 * 3600
    client.communicate()
    local.assert_nothing_is_left()


@pytest.mark.parametrize("has_session", [True, False])
def test_a_job_that_ends_while_away_leaves_nothing_once_the_path_is_back(local, outage, has_session):
    command = [local.member, "hold"] if has_session else ["sh", "-c", "echo; cat"]
    job = local.start(local.outboard, "run", "--via-tunnel", *command)
    job.stdout.readline()
    with outage() as let_pass:
        job.kill()
        job.communicate()
        let_pass(hours=1)
        assert local.running("outboard-host")
    wait_until(lambda: not local.running(), seconds=90)
