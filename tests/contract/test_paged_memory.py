"""Large managed and mapped memory: right wherever the client runs, at a cost that follows what the host touches."""

import re
import signal
import subprocess
from pathlib import Path

import pytest
from launchers import ThroughOutboard, clean_environment, environment_for

HERE = Path(__file__).parent
MIB = 1 << 20
KINDS = pytest.mark.parametrize("kind", ["0", "1", "2"], ids=["managed", "mapped", "registered"])


def contracts_in(name):
    return re.findall(r"^CONTRACT(?:_OF_OUTBOARD)?\((\w+)\)", (HERE / name).read_text(), re.M)


@pytest.mark.parametrize("name", contracts_in("paged_memory.c"))
@pytest.mark.parametrize(
    "setting", ["AS_ORDINARY_USER", "WITHOUT_USERFAULTFD", "OUTBOARD_TEST_NO_PAGE_MOVES", "OUTBOARD_TEST_HASTY_PAGING"]
)
def test_on_other_clients(remote, contract, setting, name):
    assert remote.check(contract, name, env={setting: "1"} | environment_for(name)) == "ok\n"


@pytest.mark.parametrize("name", contracts_in("host_memory.c") + contracts_in("order.c"))
def test_small_memory_behaves_the_same_when_paged(remote, contract, name):
    assert remote.check(contract, name, env={"OUTBOARD_TEST_HASTY_PAGING": "1"}) == "ok\n"


def test_an_ordinary_users_locks_are_never_evicted(remote, contract):
    settings = {"AS_ORDINARY_USER": "1", "OUTBOARD_TEST_HASTY_PAGING": "1"}
    assert remote.check(contract, "threads_wait_on_a_lock_in_large_memory", env=settings) == "ok\n"


def test_an_ordinary_users_go_program_passes_untouched_memory_to_linux(remote, contract):
    settings = {"AS_ORDINARY_USER": "1", "GO_RUNTIME": str(contract.parent / "libgo_runtime.so")}
    assert remote.check(contract, "go_writes_large_memory_that_it_has_not_touched", env=settings) == "ok\n"


@pytest.fixture
def report_of(remote, contract):
    if "userfaultfd" in remote.run(contract, "steps_in_host_memory", env={"OUTBOARD_DEBUG": "1"}).stderr:
        pytest.skip("needs userfaultfd")

    def run(name, **settings):
        assert remote.check(contract, name, env=settings) == "ok\n"
        return remote.report

    return run


@KINDS
@pytest.mark.parametrize("user", [{}, {"AS_ORDINARY_USER": "1"}], ids=["root", "ordinary"])
def test_what_the_host_never_reads_stays_on_the_server(report_of, kind, user):
    report = report_of("kernels_rewrite_what_the_host_never_reads", KIND=kind, STEPS="40", **user)
    assert report["bytes_received"] < 4 * MIB  # of 160 MiB that changed


def test_the_switch_turns_paging_off(report_of):
    report = report_of("kernels_rewrite_what_the_host_never_reads", STEPS="3", OUTBOARD_NO_PAGING="1")
    assert report["bytes_received"] > 8 * MIB


@KINDS
def test_a_new_word_takes_one_round_trip_and_a_much_used_one_none(report_of, kind):
    def extra(name):
        few, many = (report_of(name, KIND=kind, STEPS=steps)["round_trips"] for steps in ("10", "110"))
        return many - few

    assert 195 <= extra("the_host_reads_a_new_word_each_step") <= 205
    assert extra("the_host_reads_the_same_word_each_step") <= 110


def test_pages_that_did_not_change_cross_once(report_of):
    once, often = (report_of("the_host_reads_all_that_does_not_change", STEPS=steps) for steps in ("1", "8"))
    assert once["round_trips"] - report_of("the_host_reads_all_that_does_not_change", STEPS="0")["round_trips"] <= 12
    assert often["bytes_received"] - once["bytes_received"] < MIB // 4  # of 14 MiB that it read again


@KINDS
@pytest.mark.usefixtures("plain_build")
def test_untouched_memory_takes_none_of_the_clients(report_of, kind):
    assert report_of("untouched_memory_takes_none_of_the_clients", KIND=kind)["bytes_received"] < 4 * MIB


def test_a_stale_address_costs_no_round_trips_and_few_bytes(report_of):
    few, many = (report_of("steps_with_a_stale_address", STEPS=steps) for steps in ("10", "110"))
    assert many["round_trips"] - few["round_trips"] <= 110
    assert many["bytes_sent"] - few["bytes_sent"] < 100 * 4000 * 1.5
    assert many["bytes_received"] < MIB


def test_a_stale_address_leaves_batches_compressed_on_a_slow_link(report_of, slow_down):
    slow_down(2, 400)
    plain = report_of("batches_with_a_stale_address", NOT_STALE="1", OUTBOARD_NO_CACHE="1")["bytes_sent"]
    stale = report_of("batches_with_a_stale_address", OUTBOARD_NO_CACHE="1")["bytes_sent"]
    assert stale < 1.25 * plain < 6 * MIB
    assert report_of("batches_with_a_stale_address", OUTBOARD_NO_COMPRESSION="1")["bytes_sent"] > 12 * MIB


@pytest.mark.usefixtures("report_of")
def test_a_stream_cannot_write_a_value_to_managed_memory(each_way, contract):
    assert each_way.check(contract, "a_stream_cannot_write_a_value_to_large_managed_memory") == "ok\n"


@pytest.mark.usefixtures("report_of")
def test_hints_reach_the_driver(build_dir, contract, tmp_path):
    (tmp_path / "own").mkdir()
    with ThroughOutboard(build_dir, False, tmp_path / "own", {"OUTBOARD_TEST_SHOW_HINTS": "1"}) as remote:
        said = remote.run(contract, "gives_hints").stderr
    assert said == "advice 3: 100 bytes from 4096, device -1\nprefetch 1: 33554432 bytes from 0, device 0\n"


def test_atomics_on_one_managed_word_fail_loudly(remote, contract):
    done = remote.run(contract, "a_host_and_a_kernel_add_to_one_word", env={"KIND": "0"})
    assert done.stdout.splitlines()[:1] != ["0"]
    assert "changed the same bytes at once" in done.stderr
    assert "concurrentManagedAccess is 0" in done.stderr


def test_atomics_on_one_mapped_word_are_named(remote, contract):
    """A local GPU loses such updates too, and plain stores from both sides are allowed."""
    done = remote.run(contract, "a_host_and_a_kernel_add_to_one_word", env={"KIND": "1"})
    assert done.stdout == "0\nok\n"
    assert 1 <= done.stderr.count("hostNativeAtomicSupported is 0") <= 2


@pytest.mark.usefixtures("plain_build", "report_of")
def test_a_page_that_was_lost_with_the_server_is_not_made_up(remote, contract):
    command = remote.command(contract, "touches_managed_memory_when_its_input_ends")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=clean_environment(), text=True, **pipes) as program:
        assert program.stdout.readline() == "ready\n"
        remote.server.send_signal(signal.SIGINT)
        assert "outboard:" in program.stderr.readline()
        remote.server.wait()
        said = program.communicate()[1]
    assert program.returncode in (-signal.SIGSEGV, 128 + signal.SIGSEGV)
    assert "lost with the server" in said
