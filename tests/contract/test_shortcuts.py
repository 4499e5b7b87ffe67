"""That the shortcuts of shortcuts.c are taken, and can be turned off."""

import subprocess


def test_host_functions_do_not_hold_a_stream_that_only_waits(remote, contract):
    assert remote.check(contract, "host_functions_behind_event_waits") == "ok\n"


def test_only_strict_sync_waits_for_each_upload(remote, contract):
    round_trips = {}
    for strict in ("0", "1"):
        remote.check(contract, "a_hundred_blocking_uploads", env={"OUTBOARD_STRICT_SYNC": strict})
        round_trips[strict] = remote.report["round_trips_by_function"].get("cuMemcpyHtoD_v2", 0)
    assert round_trips["1"] == 100
    assert round_trips["0"] < 50  # One, and more only while the other streams' work is still running.


def test_every_other_synchronize_waits_for_the_upload(remote, contract, build_dir):
    command = [build_dir / "bin/slow_link", "0", remote.address.split(":")[1], "50000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as relay:
        try:
            remote.address = f"127.0.0.1:{int(relay.stdout.readline())}"
            assert remote.check(contract, "synchronize_in_each_way_after_an_upload") == "ok\n"
        finally:
            relay.kill()
