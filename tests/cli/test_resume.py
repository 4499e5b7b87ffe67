"""A CUDA session on the test driver, whose connections are cut."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cli_rig import PATIENCE, assert_one_line, is_gone, wait_until


class Program:
    """Copies and launches in rounds, checking every result, until its input ends."""

    def __init__(self, rig, *options, prefix=()):
        self.out, self.err = rig.home / "program.out", rig.home / "program.err"
        command = [rig.build_dir / "tests/contract/contract", "work_until_the_input_ends"]
        with self.out.open("w") as out, self.err.open("w") as err:
            self.process = rig.start(*prefix, rig.outboard, "run", *options, "--", *command, stdout=out, stderr=err)
        self.goes_on()

    def goes_on(self):
        enough = self.out.read_text().count("\n") + 2
        wait_until(lambda: self.out.read_text().count("\n") >= enough or self.process.poll() is not None)
        assert self.process.poll() is None, self.err.read_text()

    def finish(self):
        """Returns the lines of its stderr."""
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == 0, self.err.read_text()
        assert self.out.read_text().endswith("\nok\n")
        return self.err.read_text().splitlines()


def start_relay(rig, served, port=0):
    relay = rig.start(rig.build_dir / "bin/slow_link", port, served.port, 0)
    if not port:
        relay.port = int(relay.stdout.readline())
        rig.environment["OUTBOARD_SERVER"] = f"127.0.0.1:{relay.port}"
    return relay


def assert_dropped_and_back(lines, times):
    assert len(lines) == 2 * times, lines
    assert all("dropped" in line for line in lines[::2]) and all("is back;" in line for line in lines[1::2])


def test_every_result_is_right_across_cuts_and_each_gets_two_lines(rig, served):
    relay = start_relay(rig, served)
    program = Program(rig)
    workers, moments = served.workers(), random.Random(1)
    for cuts in range(1, 31):
        time.sleep(moments.uniform(0, 0.05))
        relay.send_signal(signal.SIGUSR1)
        wait_until(lambda cuts=cuts: program.err.read_text().count("is back;") == cuts)
    program.goes_on()
    assert served.workers() == workers
    assert_dropped_and_back(program.finish(), 30)


def test_calls_wait_for_a_tunnel_that_is_down(rig, served):
    relay = start_relay(rig, served)
    program = Program(rig)
    relay.kill()
    relay.wait()  # only then is its port free
    wait_until(lambda: "dropped" in program.err.read_text())
    start_relay(rig, served, relay.port)
    program.goes_on()
    assert_dropped_and_back(program.finish(), 1)


def test_ctrl_c_ends_a_waiting_program_and_its_session_once_the_path_is_back(rig, served):
    relay = start_relay(rig, served)
    program = Program(rig, prefix=["env", "--default-signal=INT"])
    relay.kill()
    relay.wait()  # only then is its port free
    wait_until(lambda: "dropped" in program.err.read_text())
    program.process.send_signal(signal.SIGINT)
    assert program.process.wait(PATIENCE) == -signal.SIGINT
    assert served.workers()
    start_relay(rig, served, relay.port)
    wait_until(lambda: not served.workers(), seconds=5)


def test_a_killed_client_behind_a_relay_is_freed_within_a_second(rig, served):
    start_relay(rig, served)
    Program(rig).process.kill()
    wait_until(lambda: not served.workers(), seconds=1)


def test_a_client_that_exits_behind_a_relay_is_freed_even_without_outboard_run(rig, served):
    start_relay(rig, served)
    shim = {"LD_LIBRARY_PATH": str(rig.build_dir / "lib/outboard")}
    done = rig.finish(rig.build_dir / "tests/contract/contract", "work_until_the_input_ends", env=shim)
    assert (done.returncode, done.stderr) == (0, "")
    wait_until(lambda: not served.workers(), seconds=1)


def test_a_server_that_stops_behind_a_relay_is_reported_at_once(rig, served):
    start_relay(rig, served)
    program = Program(rig)
    served.process.send_signal(signal.SIGINT)
    assert program.process.wait(5) != 0
    assert "lost the server" in program.err.read_text()


@pytest.mark.parametrize("event", ["grace passes", "server restarts"])
def test_a_session_that_is_gone_is_reported_at_the_first_answer(rig, event):
    served = rig.serve("--grace", "1s" if event == "grace passes" else "1h")
    served.wait_until_idle()
    relay = start_relay(rig, served)
    program = Program(rig)
    (worker,) = served.workers()
    cut_at = time.monotonic()
    relay.kill()
    relay.wait()  # only then is its port free
    if event == "server restarts":
        served.process.kill()
        served.process.wait()
        served = rig.serve("--listen", served.address)
    wait_until(lambda: is_gone(worker))
    assert event == "server restarts" or time.monotonic() - cut_at >= 1
    start_relay(rig, served, relay.port)
    assert program.process.wait(5) != 0
    why = "ended the session: its connection did not come back" if event == "grace passes" else "server was restarted"
    assert why in program.err.read_text()


def test_lanes_spread_over_the_given_ports(rig):
    served = rig.serve("--listen", "127.0.0.1:0,127.0.0.1:0", "--lanes", "3", "--socket-buffer", "1M")
    second = int(served.log.read_text().partition("also listening on 127.0.0.1:")[2].split()[0])
    program = Program(rig, "--paths", second, "--bind", "127.0.0.9")

    def connections_to(port):
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        return sum(row[1].startswith("0900007F:") and row[2:4] == [f"0100007F:{port:04X}", "01"] for row in rows)

    wait_until(lambda: (connections_to(served.port), connections_to(second)) == (2, 2))
    program.goes_on()
    assert program.finish() == []


@pytest.mark.parametrize(
    "arguments",
    [("serve", "--grace", "soon"), ("serve", "--cpus", "9-1"), ("run", "--lanes", "99"), ("run", "--bind", "no-such0")],
)
def test_a_bad_setting_is_named(rig, arguments):
    command = ["true"] if arguments[0] == "run" else []
    assert_one_line(rig.cli(*arguments, *command), *arguments[1:], "; write ", status=2)


@pytest.mark.parametrize("keeps_the_old_one", [False, True])
def test_the_client_changes_its_address_mid_transfer(rig, keeps_the_old_one):
    """The two ends have network namespaces of their own, with nothing in them but the cable between them."""
    if not shutil.which("ip") or subprocess.run(["unshare", "-rn", "true"], check=False).returncode != 0:
        pytest.skip("needs ip(8) and the right to make namespaces")
    rig.environment["PATH"] = os.environ["PATH"]

    def make_namespace(*prefix):
        holder = rig.start(*prefix, "sh", "-c", "echo; exec cat")
        holder.stdout.readline()
        return holder.pid, ["nsenter", "-t", holder.pid, "-U", "-n", "--preserve-credentials"]

    def ip(place, *commands):
        done = rig.finish(*place, "ip", "-batch", "-", stdin_text="\n".join(commands) + "\n")
        assert done.returncode == 0, done.stderr

    _, at_server = make_namespace("unshare", "-rn")
    client_namespace, at_client = make_namespace(*at_server, "unshare", "-n")
    if rig.finish(*at_server, "ip", *f"link add s type veth peer name c netns {client_namespace}".split()).returncode:
        pytest.skip("this kernel has no veth devices")
    ip(at_server, "address add 192.0.2.1/24 dev s", "link set s up")
    ip(at_client, "address add 192.0.2.2/24 dev c", "link set c up")
    served = rig.serve("--listen", "s:0", prefix=at_server)
    program = Program(rig, "--server", f"192.0.2.1:{served.port}", prefix=at_client)

    if keeps_the_old_one:  # As when another network becomes the default, and the first no longer answers.
        ip(at_client, "address add 192.0.2.3/24 dev c", "route add 192.0.2.1 dev c src 192.0.2.3")
        time.sleep(1)
        program.goes_on()
        assert program.err.read_text() == ""  # What still works is left alone.
        ip(at_server, "neighbour replace 192.0.2.2 lladdr 02:00:00:00:00:01 dev s")
    else:
        ip(at_client, "address del 192.0.2.2/24 dev c", "address add 192.0.2.3/24 dev c")
    wait_until(lambda: "is back;" in program.err.read_text())
    assert "address changed" in program.err.read_text()  # Not found out by the long silence.
    program.goes_on()
    assert_dropped_and_back(program.finish(), 1)


WORKLOADS = """
import ctypes, time

def build():
    cuda = ctypes.CDLL("libcuda.so.1")
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0

    def step(_):
        time.sleep(0.05)
        assert cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
        return total.value

    return step

WORKLOADS = {"asking": (build, 1)}
"""


def test_the_benchmark_cuts_and_reports(rig, direct):
    (rig.home / "workloads.py").write_text(WORKLOADS)
    options = ["--build-dir", rig.build_dir, "--driver", rig.driver, "--workloads-file", "workloads.py"]
    bench = [sys.executable, Path(__file__).parents[2] / "bench/run.py", *options, "--json", "saved.json"]
    done = rig.finish(*direct.foreign(*bench), "--cut-every", "0.4", "--seconds", "2", "asking")
    assert done.returncode == 0, done.stderr
    run = json.loads((rig.home / "saved.json").read_text())["workloads"][0]["runs"][-1]
    assert run["verdict"] == "equal" and len(run["resumed_after_ms"]) >= 2
    assert f"went on after {len(run['resumed_after_ms'])} cuts" in done.stdout
