"""Updating and launching a graph costs no round trip."""

import pytest


@pytest.mark.parametrize(
    "name",
    [
        "steps_that_update_the_nodes_of_an_exec",
        "steps_that_update_an_exec_from_its_graph",
        "steps_that_capture_a_child_again",
    ],
)
def test_a_step_of_updates_makes_no_round_trip(remote, build_dir, name):
    reports = []
    for steps in (4, 104):
        remote.check(build_dir / "tests/contract/contract", name, env={"STEPS": str(steps)})
        reports.append(remote.report)
    short, long = reports
    assert long["calls"] - short["calls"] >= 100 * 28
    assert long["round_trips"] <= short["round_trips"] + 2, reports


@pytest.mark.gpu  # the test driver has no such nodes
def test_a_batch_node(each_way, contract):
    assert each_way.check(contract, "a_batch_node_runs_and_gives_back_its_operations") == "ok\n"
