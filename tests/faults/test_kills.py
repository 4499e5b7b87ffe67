"""A process is killed at a seeded point in the middle of work.
docs/internals/stress-tests.md has the method and the variables."""

import ctypes
import os
import random
import signal
import time

import pytest
from scenarios import FAST_LINK, SLOW_LINK, require_served
from stage import Promises, Stage, Violation, require, require_clear_end

KILLS = int(os.environ.get("FAULT_KILLS", "2"))
SEED = os.environ.get("FAULT_SEED", "1")
GPU_LOOP = "small launches events host graph shared pieces large"
STORE_LOOP = "put snapshot table send sync pin sync bulk"
NVML_MEMORY_V2 = 2 << 24 | 40  # the version and size of nvmlMemory_v2_t
HELD, SLACK = 256 << 20, 64 << 20  # what the step `hold` takes; what the driver may keep for itself


@pytest.fixture
def stage(build_dir, on_gpu, tmp_path):
    with Stage(build_dir, tmp_path, on_gpu) as stage:
        yield stage
        stage.require_no_sanitizer_report()


def each_moment(stage, victim, kills, attempt):
    for number in range(kills):
        try:
            attempt(random.Random(f"{SEED} {victim} {number}"))
        except Violation as error:
            pytest.fail(f"kill {number}: NOT SO: {error}\n{stage.transcript()}", pytrace=False)
    stage.stop_server()


def let_run(stage, program, steps, moment):
    """Until `steps` are done, and then some way into the next."""
    is_there = lambda: stage.so_far(program).out.count("did ") >= steps or program.poll() is not None  # noqa: E731
    stage.wait(is_there, "the program gets on", interval=0.001)
    time.sleep(moment.uniform(0, 0.01))
    require(program.poll() is None, "the program runs until the kill")


class GpuMeter:
    """The GPU's memory, by NVML."""

    class Process(ctypes.Structure):
        _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_uint64), ("instances", ctypes.c_uint * 2))

    def __init__(self):
        self.nvml, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
        assert self.nvml.nvmlInit_v2() == self.nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)) == 0
        self.devices = [ctypes.c_void_p() for _ in range(count.value)]
        for index, device in enumerate(self.devices):
            assert self.nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)) == 0

    def used(self):
        figures = [(ctypes.c_uint64 * 5)(NVML_MEMORY_V2) for _ in self.devices]
        assert not any(map(self.nvml.nvmlDeviceGetMemoryInfo_v2, self.devices, figures))
        return sum(used for _version, _total, _reserved, _free, used in figures)

    def used_by(self, pid):
        total = 0
        for device in self.devices:
            listed, count = (self.Process * 256)(), ctypes.c_uint(256)
            assert self.nvml.nvmlDeviceGetComputeRunningProcesses_v3(device, ctypes.byref(count), listed) == 0
            total += sum(each.bytes for each in listed[: count.value] if each.pid == pid)
        return total

    def follow(self, pid, used_before):
        """Returns a function for the bytes that a process holds. In some containers NVML knows it by another id, and
        then all growth counts as its own."""
        return (lambda: self.used_by(pid)) if self.used_by(pid) else (lambda: self.used() - used_before)


@pytest.mark.whole_gpu  # the meter may see every process
@pytest.mark.parametrize("victim", ["client", "worker", "supervisor"])
def test_a_kill_frees_the_gpu_and_the_next_client_is_served(stage, on_gpu, victim):
    meter = GpuMeter() if on_gpu else None
    assert stage.serve(), stage.transcript()

    def attempt(moment):
        stage.environment["OUTBOARD_TEST_LINK_RATE"] = moment.choice([FAST_LINK, SLOW_LINK])
        before = meter.used() if on_gpu else 0
        program = stage.start_gpu_work(f"start module hold loop {GPU_LOOP}")
        let_run(stage, program, 3 + moment.randrange(len(GPU_LOOP.split())), moment)
        (worker,) = stage.helpers("outboard-worker")
        if on_gpu:
            holding = meter.follow(worker, before)
            require((held := holding()) >= HELD, f"NVML shows the program's memory, not {held} bytes")
        killed_at = time.monotonic()
        if victim == "supervisor":
            stage.stop_server(signal.SIGKILL)
        else:
            os.kill(worker if victim == "worker" else program.pid, signal.SIGKILL)
        stage.wait_until_gone([worker])
        if on_gpu:
            stage.wait(lambda: holding() <= SLACK, "the GPU's memory comes back")
            print(f"\n{victim}: {held >> 20} MiB came back in {time.monotonic() - killed_at:.2f} s")
        ended = stage.finish(program)
        if victim != "client":
            require_clear_end(ended)
        if victim == "supervisor":
            require(stage.serve(), "the server starts again")
        require_served(stage.finish(stage.start_gpu_work("start module launches pieces")))
        stage.wait_for_workers()

    each_moment(stage, victim, 1 if on_gpu and "FAULT_KILLS" not in os.environ else KILLS, attempt)


@pytest.mark.parametrize("victim", ["client", "store", "supervisor"])
def test_a_kill_loses_nothing_that_the_store_acknowledged(stage, on_gpu, victim):
    if on_gpu:
        pytest.skip("uses no GPU")
    options, promises = ("--store-dir", stage.home / "store"), Promises()
    assert stage.serve(*options), stage.transcript()

    def attempt(moment):
        program = stage.start_store_work(f"open get loop {STORE_LOOP}")
        let_run(stage, program, 2 + moment.randrange(2 * len(STORE_LOOP.split())), moment)
        (store,) = stage.helpers("outboard-store")
        if victim == "supervisor":
            stage.stop_server(signal.SIGKILL)
        else:
            os.kill(store if victim == "store" else program.pid, signal.SIGKILL)
        ended = stage.finish(program)
        if victim != "client":
            require_clear_end(ended)
            stage.wait_until_gone([store])
        promises.note(ended, store_died=victim != "client")
        if victim == "supervisor":
            require(stage.serve(*options), "the server starts again")
        promises.note(require_served(stage.finish(stage.start_store_work("open get"))))

    each_moment(stage, victim, KILLS, attempt)
