"""What a worker can reach, and the spare that waits to become one."""

import os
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
    denied = [f"read {path}" for path in secrets] + [f"write {lab.home}/.profile", "peek memory"]
    allowed = ["read /proc/self/maps", "read /sys/devices", "write /dev/null", f"read {lab.driver}"]
    errands.write_text("\n".join(denied + allowed))
    lab.puppet("ada")
    for errand in denied + allowed:
        assert lab.logged(f"{'could not' if is_confined and errand in denied else 'could'} {errand}\n"), errand
    assert owners("hold(plain, MIB)") is None


def test_a_spare_with_the_driver_loaded_becomes_the_next_worker(lab):
    served = lab.open(env={"OUTBOARD_TEST_DEVICES": "2"})
    (spare,) = wait_until(served.spares)
    wait_until(lambda: "libcuda" in Path(f"/proc/{spare}/maps").read_text())
    puppet = lab.puppet(env={"CUDA_VISIBLE_DEVICES": "1"})
    (session,) = lab.sessions()
    assert (session["worker_pid"], session["gpus"]) == (spare, [1])
    assert 64 << 40 <= puppet("alloc(MIB)") < 68 << 40, "in the client's window"
    threads = list(Path(f"/proc/{spare}/task").iterdir())
    assert len(threads) > 3 and all("Seccomp:\t2" in (thread / "status").read_text() for thread in threads)

    (second,) = wait_until(served.spares)
    os.kill(second, signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{second}").exists())
    lab.puppet()
