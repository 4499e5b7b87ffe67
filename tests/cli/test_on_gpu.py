"""What only NVIDIA's driver and nvidia-smi can show."""

import subprocess
import sys

import pytest
from cli_rig import wait_until
from launchers import clean_environment

pytestmark = pytest.mark.gpu

HOLD_FOUR_GIB = """
import ctypes, sys
cuda = ctypes.CDLL("libcuda.so.1")
context, memory = ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
print(cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(4 << 30)), flush=True)
sys.stdin.read()
"""


def native_smi(*arguments):
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=True).stdout


def used_mib():
    return sum(map(int, native_smi("--query-gpu=memory.used", "--format=csv,noheader,nounits").split()))


def test_nvidia_smi_shows_the_servers_gpu_to_a_client_without_one(remote, tmp_path):
    def through(*arguments):
        return remote.check("nvidia-smi", *arguments, env={"PATH": str(tmp_path)})

    name = native_smi("--query-gpu=name", "--format=csv,noheader").splitlines()[0]
    assert through("-L") == native_smi("-L")
    assert name[:12] in through()
    assert through("--query-gpu=name,memory.used", "--format=csv").startswith(f"name, memory.used [MiB]\n{name}, ")


@pytest.mark.whole_gpu
def test_a_killed_client_gives_its_memory_back_within_a_second(remote):
    command = remote.command(*remote.foreign(sys.executable, "-c", HOLD_FOUR_GIB))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=clean_environment(), **pipes) as client:
        assert client.stdout.readline() == b"0\n"
        held = used_mib()
        client.kill()
        wait_until(lambda: used_mib() <= held - 4096, seconds=1)
