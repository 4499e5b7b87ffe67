"""What kernels print reaches the program's own streams, and a program may end with work in flight."""

import pytest
from both_ways import BothWays

PRINTED = "before\nkernel says 1\nbetween\nkernel says 2\nthen\nkernel says 3\nafter\n"
ENDINGS = {"exit": "queued\n", "_exit": "queued\n", "exec": "queued\nqueued\n"}


@pytest.fixture
def endings(build_dir):
    return build_dir / "tests/frameworks/endings"


def test_printf_appears_in_order(remote, endings):
    assert remote.check(endings, "printf") == PRINTED
    assert "kernel says" not in remote.server_log()


@pytest.mark.parametrize("mode", ENDINGS)
def test_ending_with_work_in_flight(remote, endings, mode):
    done = remote.run(endings, mode)
    assert (done.returncode, done.stdout, done.stderr) == (3, ENDINGS[mode], ""), remote.server_log()


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "status"), [("printf", 0), *((mode, 3) for mode in ENDINGS)])
def test_as_natively(direct, remote, endings, mode, status):
    runs = BothWays(direct, remote, endings, mode)
    runs.expect_status(status)
    runs.expect_same_output()


@pytest.mark.gpu
def test_a_failed_assert_is_shown_on_stderr(direct, remote, endings):
    runs = BothWays(direct, remote, endings, "assert")
    runs.expect_status(0)
    runs.expect_same_output()
    runs.expect("value == 0" in runs.native.stderr and runs.native.stderr in runs.remote.stderr, "the same message")


@pytest.mark.gpu
def test_exit_without_a_synchronize_loses_nothing_that_is_printed_natively(direct, remote, endings):
    runs = BothWays(direct, remote, endings, "printf_then_return")
    runs.expect_status(0)
    runs.expect(runs.remote.stdout.startswith(runs.native.stdout), "at least the native output")
