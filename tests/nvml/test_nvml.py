"""NVML through Outboard, on the test NVML."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from launchers import Direct, ThroughOutboard, clean_environment, run_to_end

TWO_DEVICES = {"OUTBOARD_TEST_DEVICES": "2"}
DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND = 9, 12


@pytest.fixture
def program(build_dir):
    return build_dir / "tests/nvml/nvml_scenarios"


@pytest.fixture
def server(build_dir, tmp_path):
    """Never on a real GPU: some of these tests ask for changes of settings."""
    with ThroughOutboard(build_dir, False, tmp_path, TWO_DEVICES) as launcher:
        yield launcher


@pytest.mark.parametrize(
    "scenario",
    [
        "strings",
        "arrays",
        "versioned_structs",
        "embedded_pointers",
        "handles",
        "events",
        "gpm",
        "counted_initialization",
        "starting",
        "repeated_questions",
        "threads_and_forks",
    ],
)
def test_behaves_as_a_local_nvml(build_dir, server, program, scenario):
    assert Direct(build_dir, False).check(program, scenario, env=TWO_DEVICES) == "ok\n"
    done = server.run(program, scenario)
    assert (done.stdout, done.stderr) == ("ok\n", "")


@pytest.mark.parametrize("scenario", ["bad_handles", "cpu_affinity"])
def test_what_only_outboard_promises(server, program, scenario):
    assert server.check(program, scenario) == "ok\n"


def test_a_change_of_settings_is_refused_and_named_once(server, program):
    done = server.run(program, "settings")
    assert done.stdout == "ok\n"
    (line,) = done.stderr.splitlines()
    assert "nvmlDeviceSetPowerManagementLimit is refused" in line


@pytest.mark.parametrize(("drivers", "shown"), [("12080", "12080"), ("14020", "13000")])
def test_the_cuda_version_is_no_newer_than_the_build(build_dir, tmp_path, drivers, shown):
    code = "import ctypes as c; n, v = c.CDLL('libnvidia-ml.so.1'), c.c_int(); n.nvmlInit_v2()\n"
    code += "n.nvmlSystemGetCudaDriverVersion_v2(c.byref(v)); print(v.value)"
    with ThroughOutboard(build_dir, False, tmp_path, {"OUTBOARD_TEST_DRIVER_VERSION": drivers}) as server:
        assert server.check(*server.foreign(sys.executable, "-c", code)) == f"{shown}\n"


def test_the_worker_survives_bad_requests(build_dir, server):
    assert server.check(build_dir / "tests/nvml/nvml_bad_requests") == "ok\n"


def test_the_report_counts_round_trips_and_a_nested_init_costs_none(server, program):
    server.check(program, "counted_initialization")
    assert server.report["round_trips_by_function"]["nvmlInit_v2"] == 1
    assert server.report["round_trips_by_function"]["nvmlShutdown"] == 1  # The one too many, which has to fail.
    assert server.report["calls"] == server.report["round_trips"] + 6


def test_unchanging_answers_are_asked_for_once_and_together(server, program):
    server.check(program, "starting")
    for_each_gpu = ("HandleByIndex_v2", "HandleByPciBusId_v2", "NvLinkCapability", "P2PStatus")
    expected = {"nvmlInit_v2": 1} | {f"nvmlDeviceGet{name}": 2 for name in for_each_gpu}
    assert server.report["round_trips_by_function"] == expected
    assert server.report["calls"] > 150


def test_what_can_change_is_asked_for_each_time(server, program):
    server.check(program, "repeated_questions")
    trips = {name.removeprefix("nvmlDeviceGet"): n for name, n in server.report["round_trips_by_function"].items()}
    assert (trips["PowerManagementLimit"], trips["Index"], trips["HandleByUUID"]) == (4, 4, 4 + 1)  # Of a MIG device.
    assert trips["PciInfo_v2"] == 1 + 4  # Those with a bad argument.


def test_no_server_gives_one_line_and_an_error(build_dir, server, program):
    server.server.terminate()
    server.server.wait()
    settings = {
        "LD_LIBRARY_PATH": str(build_dir / "lib/outboard"),
        "OUTBOARD_SERVER": server.address,
        "OUTBOARD_KEY_FILE": str(server.folder / "key"),
    }
    done = run_to_end([program, "strings"], clean_environment() | settings)
    assert (done.returncode, done.stdout) == (DRIVER_NOT_LOADED, "Driver Not Loaded\n")
    (line,) = done.stderr.splitlines()
    assert server.address in line


def test_a_server_without_nvml_gives_one_line_and_an_error(build_dir, tmp_path, program):
    launcher = ThroughOutboard(build_dir, False, tmp_path)
    launcher.test_driver = shutil.copy(launcher.test_driver, tmp_path)
    with launcher:
        done = launcher.run(program, "strings")
    assert done.returncode == LIBRARY_NOT_FOUND
    (line,) = done.stderr.splitlines()
    assert "has no libnvidia-ml.so.1" in line


def test_a_server_that_dies_gives_one_line_and_an_error(server, program):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(server.command(program, "server_dies"), text=True, **pipes) as client:
        assert client.stdout.readline() == "waiting\n"
        pid = server.server.pid
        for worker in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            os.kill(int(worker), signal.SIGKILL)
        server.server.terminate()
        server.server.wait()
        stdout, stderr = client.communicate("\n")
    assert stdout == "ok\n", stderr
    (line,) = stderr.splitlines()
    assert f"NVML lost the server at {server.address}" in line


def test_exports_are_exactly_nvml(build_dir):
    command = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", build_dir / "lib/outboard/libnvidia-ml.so"]
    exported = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    annotated = re.findall(r"(?m)^nvml\w+", (Path(__file__).parents[2] / "api/nvml/nvml.api").read_text())
    undeclared = {"nvmlInternalGetExportTable", "nvmlGetBlacklistDeviceCount", "nvmlGetBlacklistDeviceInfoByIndex"}
    assert exported == set(annotated) | undeclared
