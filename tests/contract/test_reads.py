"""A program waits only for what it reads, and reads in a row share a round trip."""

import pytest


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("steps_that_save_a_tensor", 8),
        ("steps_that_save_a_tensor_from_the_last", 8),
        ("steps_that_log_scattered_scalars", 100 + 3),
        ("steps_that_are_timed_by_events", 3),
        ("steps_that_wait_for_an_event_and_then_its_stream", 100 + 3),
        ("steps_that_check_a_result_in_a_new_pinned_word", 100 + 3),
    ],
)
def test_round_trips_of_a_hundred_steps(remote, extra_round_trips, name, most):
    assert extra_round_trips(remote, name) <= most, remote.report["round_trips_by_function"]


def test_a_stream_does_not_wait_for_the_client_at_each_upload(remote, contract):
    remote.check(contract, "steps_that_upload_a_batch_among_callbacks", env={"STEPS": "100"})
    assert remote.report["stream_round_trips"] <= 2, remote.report  # For the callbacks before the last synchronize.


def test_a_stream_that_waits_for_the_client_is_counted(remote, contract):
    remote.check(contract, "steps_that_wait_for_a_host_function", env={"STEPS": "10"})
    assert remote.report["stream_round_trips"] == 10


def test_reading_ahead_wastes_little(remote, contract):
    size, reads = 64 << 10, 400
    remote.check(contract, "reads_that_skip_far", env={"STEPS": str(reads)})
    assert remote.report["bytes_received"] <= reads * (size + size // 8 + (16 << 10)) + (512 << 10)
