"""`outboard doctor` names what is wrong, and only that."""

import json
import sys

import pytest
from cli_rig import OTHER_KEY, greeting, mock_server


def examine(rig, *options, **env):
    result = rig.cli("doctor", "--json", *options, env=env)
    report = json.loads(result.stdout)
    checks = {each["check"]: each for each in report["checks"]}
    failed = [name for name, each in checks.items() if each["status"] == "failed"]
    assert (result.returncode, report["ok"], report["version"]) == (int(bool(failed)), not failed, 1)
    return checks, failed


def with_torch(rig, version, cuda):
    (rig.home / "torch").mkdir(exist_ok=True)
    (rig.home / "torch/__init__.py").write_text("raise SystemExit('too slow to import')")
    (rig.home / "torch/version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}\n")
    return {"PYTHONPATH": str(rig.home), "OUTBOARD_PYTHON": sys.executable}


def test_a_healthy_server_is_measured_and_a_pytorch_too_new_for_it_is_named(rig):
    served = rig.serve(env={"OUTBOARD_TEST_DEVICES": "2"})
    checks, failed = examine(rig, **with_torch(rig, "9.0+cu140", "14.0"))
    assert failed == ["pytorch"] and "needs CUDA 14, but the server's driver has 13" in checks["pytorch"]["detail"]
    assert " ".join(checks) == "client server protocol key gpu round-trip bandwidth paging libcuda pytorch"
    assert (checks["gpu"]["count"], checks["gpu"]["cuda_version"], checks["gpu"]["server"]) == (
        2,
        13000,
        served.address,
    )
    assert float(checks["round-trip"]["detail"].split()[0]) == pytest.approx(
        checks["round-trip"]["seconds"] * 1e3, 0.01
    )
    assert checks["bandwidth"]["upload_bytes_per_second"] > 0
    assert f"loads {rig.build_dir}/lib/outboard/libcuda.so.1 under" in checks["libcuda"]["detail"]


def test_the_step_of_the_handshake_that_fails_is_named(rig):
    rig.serve("--driver", "/none")
    assert examine(rig)[1] == ["gpu"]
    checks, failed = examine(rig, OUTBOARD_KEY=OTHER_KEY)
    assert failed == ["key"] and checks["protocol"]["status"] == "ok"
    checks, failed = examine(rig, "--key-file", "missing")
    assert failed == ["key"] and checks["server"]["status"] == "ok" and "cannot read" in checks["key"]["detail"]
    for answer, step in [(greeting(version=999), "protocol"), (b"HTTP/1.1 400 Bad Request\r\n", "server")]:
        with mock_server(answer) as address:
            checks, failed = examine(rig, "--server", address)
        assert failed == [step] and "key" not in checks


@pytest.mark.parametrize(("version", "cuda", "status"), [("2.11.0+cpu", None, "failed"), ("2.11.0", "12.8", "ok")])
def test_this_machine_is_examined_even_without_a_server(rig, version, cuda, status):
    result = rig.cli("doctor", env=with_torch(rig, version, cuda) | {"LD_LIBRARY_PATH": str(rig.driver.parent)})
    lines = {line.split()[1]: line for line in result.stdout.splitlines()}
    assert lines["server"].startswith("failed") and "no server is named" in lines["server"]
    assert lines["pytorch"].startswith(status) and version in lines["pytorch"]
    assert lines["libcuda"].endswith(f"and {rig.driver} without it")


def test_a_preloaded_driver_is_found(rig, plain_build):
    checks, failed = examine(rig, LD_PRELOAD=str(rig.driver))
    assert "libcuda" in failed and f"would load {rig.driver} even under" in checks["libcuda"]["detail"]


def test_each_server_of_a_list_is_examined(rig):
    first = rig.serve("--driver", "/none")
    with mock_server(b"HTTP/1.1 400 Bad Request\r\n") as second:
        checks, failed = examine(rig, "--server", f"{first.address},{second}")
    assert {name: checks[name]["server"] for name in failed} == {"gpu": first.address, "server": second}
