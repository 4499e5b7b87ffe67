"""What a worker can reach, and the standby that waits to become one."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from cli_rig import wait_until


@pytest.mark.parametrize("is_confined", [True, False])
def test_a_worker_reaches_its_own_files_and_no_secret(lab, is_confined):
    errands, store = lab.figures / "errands", lab.home / "store"
    store.mkdir()
    lab.add_key("ada")
    options = ["--driver", lab.build_dir / "tests/cli/libcli_curious_driver.so", "--store-dir", store]
    served = lab.open(*options, *([] if is_confined else ["--unconfined"]), env={"OUTBOARD_TEST_ERRANDS": str(errands)})
    owners = lab.puppet()
    if lab.logged("Without Landlock"):
        pytest.skip("this kernel has no Landlock")
    assert lab.logged("workers are confined: no new privileges" if is_confined else "workers are not confined")

    backup = lab.key_list.with_name("key.list~")
    backup.write_text("old keys")
    other_worker = lab.sessions()[0]["worker_pid"]
    (owners_cache,) = (lab.home / ".cache/outboard/content").glob("[0-9a-f]" * 32)
    secrets = [lab.key_file, lab.key_list, backup, store, owners_cache, owners_cache / "jit"]
    secrets += [f"/proc/{pid}/{part}" for pid in (served.process.pid, other_worker) for part in ("environ", "maps")]
    (lab.home / "notes").write_text("the user's own")
    owners_kernels = Path((owners_cache / "jit").read_text())
    secrets += [lab.home / "notes", lab.home, __file__, "/tmp", owners_kernels.parent]
    secrets += ["/etc/shadow"] if os.access("/etc/shadow", os.R_OK) else []
    denied = [f"read {path}" for path in secrets] + [f"write {lab.home}/.profile", "peek memory"]
    allowed = ["read /proc/self/maps", "read /sys/devices", "write /dev/null", f"read {lab.driver}"]
    allowed += ["read /etc/ld.so.cache", "write /proc/thread-self/comm", "load libm.so.6", "cache kernel"]
    errands.write_text("\n".join(denied + allowed))
    lab.puppet("ada")
    for errand in denied + allowed:
        assert lab.logged(f"{'could not' if is_confined and errand in denied else 'could'} {errand}\n"), errand
    assert owners("hold(plain, MIB)") is None


def test_a_worker_loads_the_drivers_libraries_from_a_home_and_nothing_beside_them(lab):
    """An empty entry of LD_LIBRARY_PATH is the working folder, which is the home too."""
    errands = lab.figures / "errands"
    for folder in ("conda/lib", "versions", "mps", "my driver"):
        (lab.home / folder).mkdir(parents=True)
        (lab.home / folder / "notes").write_text("the user's own")
    library = lab.build_dir / "test-driver/libnvidia-ml.so.1"
    shutil.copy(library, lab.home / "conda/lib/libnvidia-nvvm.so.4")
    shutil.copy(library, lab.home / "versions/compiler-580")
    shutil.copy(lab.driver, lab.home / "conda/lib")
    (lab.home / "my driver/libnvidia-ptxjitcompiler.so.1").symlink_to("../versions/compiler-580")
    (lab.home / "beside").symlink_to("my driver")
    driver = shutil.copy(lab.build_dir / "tests/cli/libcli_curious_driver.so", lab.home / "my driver")
    variables = {"LD_LIBRARY_PATH": f":{lab.home}/conda/lib", "CUDA_MPS_PIPE_DIRECTORY": str(lab.home / "mps")}
    lab.open("--driver", driver, env=variables | {"OUTBOARD_TEST_ERRANDS": str(errands)})
    if wait_until(lambda: lab.logged("serving 1 GPU")) and lab.logged("Without Landlock"):
        pytest.skip("this kernel has no Landlock")
    allowed = ["load libnvidia-nvvm.so.4", "load beside/libnvidia-ptxjitcompiler.so.1", "write mps/control_lock"]
    denied = [f"read {path}" for path in ("conda/lib/notes", "versions/notes", "beside/notes", "server-0.log")]
    errands.write_text("\n".join(allowed + denied))
    lab.puppet()
    for errand in allowed + denied:
        assert lab.logged(f"{'could not' if errand in denied else 'could'} {errand}\n"), errand


def test_workers_start_after_the_servers_file_is_replaced(lab):
    """A worker runs its own file again, for a helper that asks NVML."""
    (lab.home / "bin").mkdir()
    built, lab.outboard = lab.outboard, Path(shutil.copy(lab.outboard, lab.home / "bin"))
    lab.add_key("ada", "--memory", "4G")
    lab.open()
    lab.outboard.unlink()
    lab.outboard = built
    lab.set_figure("own", 3 << 30)
    puppet = lab.puppet("ada")
    wait_until(lambda: puppet("info()")[0] <= 1 << 30)


def test_a_standby_with_the_driver_loaded_becomes_the_next_worker(lab):
    served = lab.open(env={"OUTBOARD_TEST_DEVICES": "2"})
    (standby,) = wait_until(served.standbys)
    wait_until(lambda: "libcuda" in Path(f"/proc/{standby}/maps").read_text())
    puppet = lab.puppet(env={"CUDA_VISIBLE_DEVICES": "1"})
    (session,) = lab.sessions()
    assert (session["worker_pid"], session["gpus"]) == (standby, [1])
    assert 64 << 40 <= puppet("alloc(MIB)") < 80 << 40, "in the client's window"
    threads = list(Path(f"/proc/{standby}/task").iterdir())
    assert len(threads) > 3 and all("Seccomp:\t2" in (thread / "status").read_text() for thread in threads)

    (second,) = wait_until(served.standbys)
    os.kill(second, signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{second}").exists())
    lab.puppet()
