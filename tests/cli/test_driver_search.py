"""Which driver a server finds, and which it refuses."""

import json
import shutil
import sys

import pytest
from cli_rig import assert_one_line, wait_until

CURE = "upgrade NVIDIA's driver there to 550 (CUDA 12.4) or newer"


def test_a_driver_that_is_too_old_is_refused_with_the_cure(lab):
    lab.open(env={"OUTBOARD_TEST_DRIVER_VERSION": "12030"})
    wait_until(lambda: lab.logged(CURE))
    assert not lab.logged("serving")
    assert_one_line(lab.cli("run", "echo", "started"), "has CUDA 12.3", CURE)

    examined = lab.cli("doctor", "--json")
    (failed,) = [each for each in json.loads(examined.stdout)["checks"] if each["status"] == "failed"]
    assert (examined.returncode, failed["check"], CURE in failed["detail"]) == (1, "gpu", True)

    program = lab.launcher.foreign(sys.executable, "-c", "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))")
    unchecked = lab.finish(*program, env={"LD_LIBRARY_PATH": str(lab.build_dir / "lib/outboard")})
    assert int(unchecked.stdout) != 0 and CURE in unchecked.stderr


def test_the_oldest_driver_that_is_promised_is_served(lab):
    lab.open(env={"OUTBOARD_TEST_DRIVER_VERSION": "12040"})
    assert lab.puppet()("hold(plain, MIB)") is None


def test_the_driver_is_found_where_google_kubernetes_engine_mounts_it(lab):
    """With neither folder on a search path."""
    if lab.finish("unshare", "--map-root-user", "--mount", "true").returncode != 0:
        pytest.skip("cannot make a mount namespace")
    shutil.copytree(lab.driver.parent, lab.home / "local/nvidia/lib64")
    (smi := lab.home / "local/nvidia/bin/nvidia-smi").parent.mkdir()
    smi.write_text("#!/bin/sh\necho mounted\n")
    smi.chmod(0o755)
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount --bind local /usr/local && exec "$@"', "sh"]
    lab.server = lab.serve("--driver", "libcuda.so.1", prefix=mounted)
    assert lab.puppet()("len(nvml_view())") == 1
    assert lab.cli("run", "nvidia-smi").stdout == "mounted\n"
