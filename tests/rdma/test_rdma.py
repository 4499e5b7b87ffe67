"""rdma:// on real verbs, in a virtual machine that has Soft-RoCE; and what a user is told who cannot have it."""

import platform
import re
import subprocess
from pathlib import Path

import pytest
from launchers import clean_environment, run_to_end

ROOT = Path(__file__).parents[2]
HOST = "10.77.0.1"
VM_SECONDS = 1000


@pytest.fixture(autouse=True)
def _no_driver_takes_part(on_gpu):
    if on_gpu:
        pytest.skip("runs without --gpu")


@pytest.fixture
def in_vm():
    if platform.machine() != "x86_64" or platform.freedesktop_os_release()["ID"] != "debian":
        pytest.skip("scripts/softroce-vm needs Debian on x86-64")

    def check(*command):
        settings = {"OUTBOARD_TEST_RDMA": f"rdma://{HOST}", "SOFTROCE_TIMEOUT": str(VM_SECONDS)}
        done = subprocess.run(
            [ROOT / "scripts/softroce-vm", *command],
            cwd=ROOT,
            env=clean_environment() | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    return check


def passes(output):
    return len(re.findall(r"^\[ +OK \]", output, re.MULTILINE))


@pytest.mark.integration
@pytest.mark.timeout(VM_SECONDS + 60)
def test_on_soft_roce(in_vm, build_dir):
    """One machine for all, since starting it takes as long as most of them."""
    parts = {"transport": f"rdma/test_rdma_transport {HOST} && rdma/test_rdma_link"}
    is_optimized = "OUTBOARD_SANITIZE:BOOL=ON" not in (build_dir / "CMakeCache.txt").read_text()
    if is_optimized:  # the rest is too slow with sanitizers on an emulated CPU
        parts["link"] = " && ".join(f"link/test_link_{each}" for each in ("messages", "failures", "resume", "cuts"))
        parts["demo"] = f'"$1" "$0" rdma://{HOST}'
    script = 'cd "$0/tests" && ' + " && echo '<next part>' && ".join(parts.values())
    whole = in_vm("sh", "-c", script, build_dir, ROOT / "scripts/demo")
    outputs = dict(zip(parts, whole.split("<next part>"), strict=True))
    assert "SKIPPED" not in outputs["transport"]
    if is_optimized:
        assert passes(outputs["link"]) >= 17
        assert f"--server rdma://{HOST}:" in outputs["demo"]
        assert re.search(r"(\d+) of \1 results are right", outputs["demo"])


def refusal(command):
    done = run_to_end(command, clean_environment())
    assert done.returncode != 0
    assert done.stderr.count("\n") == 1, done.stderr
    return done.stderr


@pytest.fixture(params=["serve", "run"])
def over_rdma(request, remote):
    """Makes either end's command, with further options."""
    start = [remote.outboard, request.param, "--key-file", remote.folder / "key"]
    if request.param == "serve":
        return lambda *options: [*start, *options, "--listen", "rdma://127.0.0.1:0"]
    return lambda *options: [*start, *options, "--server", f"rdma://{remote.address}", "--", "true"]


def test_each_end_must_opt_in(over_rdma):
    assert re.search("does not encrypt.*--unencrypted", refusal(over_rdma()))


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="this machine has an RDMA device")
def test_no_device_is_named(over_rdma):
    assert "no RDMA device" in refusal(over_rdma("--unencrypted"))


def test_opting_in_never_leaves_tcp_unencrypted(remote):
    serve = [remote.outboard, "serve", "--key-file", remote.folder / "key", "--listen", "127.0.0.1:0"]
    assert "only for rdma://" in refusal([*serve, "--unencrypted"])
    done = remote.run("true", env={"OUTBOARD_UNENCRYPTED": "1"})
    assert done.returncode != 0
    assert "only one end" in done.stderr
