"""Past each limit of a session or a server comes a clear refusal, and what was running goes on."""

import pytest
from cli_rig import wait_until
from load_rig import Subject, full_only, usage, workers

pytestmark = pytest.mark.usefixtures("test_driver_only")


@pytest.mark.parametrize(
    ("what", "limit"),
    [
        ("pinned_memory", "768 GiB of pinned and managed memory"),
        ("a_module", "2 GiB in a module's file"),
        pytest.param("handles", "4194304 handles", marks=full_only),
        pytest.param("threads", "16384 threads", marks=full_only),
        pytest.param("tickets", "4194304 events, downloads and host functions", marks=full_only),
    ],
)
def test_the_program_is_told_once_and_goes_on(remote, build_dir, what, limit):
    done = remote.run(build_dir / "tests/contract/contract", f"past_the_limit_of_{what}")
    assert done.stdout == "ok\n", done.stderr
    (line,) = done.stderr.splitlines()
    assert f"the limit is {limit}" in line


def test_a_program_that_outruns_its_gpu_blocks_in_bounded_memory(remote):
    with Subject(remote, "past_the_limit_of_buffered_commands") as subject:
        pids = [subject.pid, *workers(remote)]
        before = [usage(pid) for pid in pids]
        subject.go_on()
        client, worker = ((usage(pid) - start).kib >> 10 for pid, start in zip(pids, before, strict=True))
        assert client < 48 and worker < 128


@full_only
def test_a_client_that_ignores_the_limit_of_handles_loses_its_session(remote, build_dir):
    assert "8388608 handles" in remote.check(build_dir / "tests/session/bad_commands", "endless-handles")


@full_only
def test_a_full_server_refuses_a_session_and_keeps_the_others(remote, build_dir):
    one_more = [build_dir / "tests/contract/contract", "threads_work_side_by_side"]
    with Subject(remote, "sessions_at_once") as subject:
        subject.go_on(1024)
        refused = remote.run(*one_more)
        assert refused.returncode != 0
        assert "the limit of 1024 sessions is reached" in refused.stderr
    wait_until(lambda: not workers(remote), seconds=60)
    assert remote.check(*one_more) == "ok\n"
