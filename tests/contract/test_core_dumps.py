"""A GPU core dump arrives whole at the path that the program named, and then the program aborts unless told not to."""

import signal
import struct
from pathlib import Path

import pytest
from launchers import ThroughOutboard

SUBJECT = "fault_with_a_core_dump"
SMALL = "skip_global_memory,skip_constbank_memory"  # With the first alone, driver 580 never finishes the dump.
ABORTED = (-signal.SIGABRT, 128 + signal.SIGABRT)


def expect_whole_dump(path: Path, said: str) -> None:
    assert path.exists(), said
    dump = path.read_bytes()
    assert dump[:4] == b"\x7fELF", said
    sections_at, section_size, sections = struct.unpack_from("<Q10xHH", dump, 40)
    assert 0 < sections_at < sections_at + section_size * sections <= len(dump), said


@pytest.mark.parametrize(
    ("by", "goes_on"),
    [("global", True), ("global", False), ("flag", True), ("variables", True), ("variables", False)],
)
def test_a_fault_leaves_a_core_dump(each_way, contract, tmp_path, by, goes_on):
    path = tmp_path / "gpu dump"
    env = {"DUMP_BY": by, "DUMP_TO": str(path)} | ({"DUMP_GOES_ON": "1"} if goes_on else {})
    if by == "variables":
        env |= {"CUDA_ENABLE_COREDUMP_ON_EXCEPTION": "1", "CUDA_COREDUMP_FILE": str(path)}
        env["CUDA_COREDUMP_GENERATION_FLAGS"] = SMALL + ",skip_abort" * goes_on
    done = each_way.run(contract, SUBJECT, env=env)
    said = f"status {done.returncode}\n{done.stderr}{done.stdout}{each_way.server_log()}"
    assert done.returncode in ((0,) if goes_on else ABORTED), said
    expect_whole_dump(path, said)


def test_the_attribute_of_one_context_gives_no_dump(each_way, contract, tmp_path):
    env = {"DUMP_BY": "context", "DUMP_TO": str(tmp_path / "core"), "DUMP_GOES_ON": "1", "DUMP_UNAWAITED": "1"}
    assert each_way.check(contract, SUBJECT, env=env) == "ok\n"
    assert not (tmp_path / "core").exists()


def test_a_core_dump_arrives_with_no_call_after_the_fault(remote, contract, tmp_path):
    done = remote.run(contract, SUBJECT, env={"DUMP_BY": "global", "DUMP_TO": f"{tmp_path}/core", "DUMP_UNASKED": "1"})
    assert done.returncode in ABORTED, done.stderr
    expect_whole_dump(tmp_path / "core", done.stderr)


def test_a_core_dump_arrives_before_a_synchronize_that_succeeds(build_dir, contract, tmp_path):
    env = {"DUMP_BY": "global", "DUMP_TO": str(tmp_path / "core"), "DUMP_GOES_ON": "1", "DUMP_UNAWAITED": "1"}
    with ThroughOutboard(build_dir, False, tmp_path) as remote:
        done = remote.run(contract, SUBJECT, env=env)
    assert done.returncode == 0, done.stderr
    expect_whole_dump(tmp_path / "core", done.stderr)


def test_a_core_dump_that_the_driver_leaves_unfinished_says_so(build_dir, contract, tmp_path):
    env = {"DUMP_BY": "global", "DUMP_TO": str(tmp_path / "core")}
    with ThroughOutboard(build_dir, False, tmp_path, {"OUTBOARD_TEST_CUT_DUMPS": "1"}) as remote:
        done = remote.run(contract, SUBJECT, env=env)
    assert done.returncode in ABORTED, done.stderr
    assert f"the GPU core dump in {tmp_path}/core is incomplete" in done.stderr
    assert "wrote a GPU core dump" not in done.stderr


def test_a_core_dump_is_named_after_the_client(remote, contract, tmp_path):
    env = {"DUMP_BY": "variables", "DUMP_TO": "unused", "CUDA_ENABLE_COREDUMP_ON_EXCEPTION": "1"}
    env |= {"CUDA_COREDUMP_FILE": f"{tmp_path}/core.%p", "CUDA_COREDUMP_GENERATION_FLAGS": SMALL}
    done = remote.run("sh", "-c", 'echo $$ && exec "$@"', "sh", contract, SUBJECT, env=env)
    expect_whole_dump(tmp_path / f"core.{done.stdout.split()[0]}", f"{done.stderr}{list(tmp_path.iterdir())}")


@pytest.mark.parametrize(("name", "why"), [("{}/none/core", "No such file"), ("|touch {}/ran", "not a command")])
def test_a_core_dump_that_cannot_be_written_says_why(remote, contract, tmp_path, name, why):
    done = remote.run(contract, SUBJECT, env={"DUMP_BY": "global", "DUMP_TO": name.format(tmp_path)})
    assert done.returncode in ABORTED, done.stderr
    assert "cannot write the GPU core dump" in done.stderr
    assert why in done.stderr
    assert not (tmp_path / "ran").exists()
