"""Making, asking about and destroying things waits only for what the client cannot know."""

import pytest


@pytest.mark.parametrize(
    ("name", "each_step"),
    [
        ("steps_that_build_a_new_graph", 0),
        ("steps_that_load_and_unload", 0),
        ("steps_that_set_and_get", 0),
        ("steps_that_give_a_graph_a_user_object", 0),
        ("steps_that_make_a_texture", 3),
    ],
)
def test_round_trips_of_a_step(remote, extra_round_trips, name, each_step):
    extra = extra_round_trips(remote, name)
    assert extra <= 100 * each_step + 3, remote.report["round_trips_by_function"]  # Some ask how full the device is.
