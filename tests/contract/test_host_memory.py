"""What the contracts on host and managed memory cannot check by themselves."""

import re
import subprocess
import time
from pathlib import Path

import pytest
from launchers import ThroughOutboard, clean_environment, run_to_end

HERE = Path(__file__).parent
CONTRACTS = re.findall(r"^CONTRACT\((\w+)\)", (HERE / "order.c").read_text(), re.M)
HINTS = re.findall(r"^SUBJECT\((\w+)\)", (HERE / "managed_advice.c").read_text(), re.M)
HIDDEN = "a_kernel_reaches_pinned_memory_by_a_hidden_address"
FLAG = "--track-all-host-memory"


@pytest.mark.parametrize("name", CONTRACTS)
def test_stream_order_needs_no_userfaultfd(remote, contract, name):
    done = remote.run(contract, name, env={"WITHOUT_USERFAULTFD": "1", "OUTBOARD_DEBUG": "1"})
    assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr
    assert ("kernels can reach" in done.stderr) == ("userfaultfd is refused" in done.stderr)


def test_a_kernels_flag_shows_with_all_its_data(each_way, contract):
    done = each_way.run(contract, "a_kernel_sets_a_flag_amid_the_data_that_it_wrote", env={"OUTBOARD_DEBUG": "1"})
    if "userfaultfd" in done.stderr:
        pytest.skip("needs userfaultfd, and the right to handle the kernel's faults")
    assert done.stdout == "ok\n", done.stderr


@pytest.mark.parametrize("name", HINTS)
def test_hints_through_outboard(remote, contract, name):
    assert remote.check(contract, name) == "ok\n"


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*HINTS, HIDDEN])
def test_natively(direct, contract, name):
    assert direct.check(contract, name) == "ok\n"


@pytest.mark.parametrize("env", [{}, {"OUTBOARD_TRACK_ALL_HOST_MEMORY": "False"}])
def test_a_hidden_address_faults_and_names_the_cure(remote, contract, env):
    done = remote.run(contract, HIDDEN, env=env)
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in done.stderr
    assert done.stderr.count(FLAG) == 1


def test_the_flag_and_its_variable_are_the_cure(remote, contract):
    assert remote.check(contract, HIDDEN, env={"OUTBOARD_TRACK_ALL_HOST_MEMORY": "1"}) == "ok\n"
    command = remote.command(contract, HIDDEN)
    command.insert(command.index("--"), FLAG)
    assert run_to_end(command, clean_environment()).stdout == "ok\n"


def test_a_fault_with_no_unshared_memory_does_not_name_the_flag(remote, contract):
    done = remote.run(contract, "a_fault_is_sticky", env={"OUTBOARD_TRACK_ALL_HOST_MEMORY": "1"})
    assert done.stdout == "ok\n"
    assert FLAG not in done.stderr


def test_a_step_in_host_memory_makes_one_round_trip(remote, extra_round_trips):
    assert extra_round_trips(remote, "steps_in_host_memory") <= 100


def family_of(pid):
    children = [child for each in Path(f"/proc/{pid}/task").glob("*/children") for child in each.read_text().split()]
    return [pid, *(member for child in children for member in family_of(int(child)))]


def wakeups_of_mirror_threads(pids):
    statuses = [path.read_text() for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/status")]
    return [re.findall(r"ctxt_switches:\s+(\d+)", status) for status in statuses if "ob-mirror" in status]


def test_both_ends_stop_looking_when_the_work_is_over(remote, contract):
    if not Path("/proc/thread-self/children").exists():
        pytest.skip("this kernel does not list a process's children")
    command = remote.command(contract, "rests_after_work_in_host_memory")
    with subprocess.Popen(command, env=clean_environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        pids = [int(program.stdout.readline()), *family_of(remote.server.pid)]
        deadline, before = time.monotonic() + 20, None
        while (now := wakeups_of_mirror_threads(pids)) != before:
            assert time.monotonic() < deadline, "still polling"
            before = now
            time.sleep(0.3)
        assert len(now) == 2
        assert program.communicate()[0] == b"ok\n"


def microseconds_behind_a_delay_kernel(launcher, contract):
    return float(launcher.check(contract, "timing_behind_a_delay_kernel").split()[0])


def test_time_behind_a_delay_kernel_leaves_out_the_drivers_calls(build_dir, contract, tmp_path):
    with ThroughOutboard(build_dir, False, tmp_path, {"OUTBOARD_TEST_LAUNCH_MICROSECONDS": "2000"}) as server:
        assert microseconds_behind_a_delay_kernel(server, contract) < 2000


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_time_behind_a_delay_kernel_is_natives(direct, remote, contract):
    native, through = (microseconds_behind_a_delay_kernel(way, contract) for way in (direct, remote))
    assert through < native + 8  # The stop event's ticket takes a few microseconds.
