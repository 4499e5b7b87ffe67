"""On a slow link, batches of commands cross compressed."""

import pytest


def test_launches_shrink_unless_compression_is_off(serve, build_dir):
    server, sent = serve(link=(1000, 20)), []
    for env in ({}, {"OUTBOARD_NO_COMPRESSION": "1"}):
        server.check(build_dir / "tests/contract/contract", "steps_that_never_wait", env={"STEPS": "100"} | env)
        sent.append(server.report["bytes_sent"])
    assert sent[0] < sent[1] / 2, sent


@pytest.mark.parametrize("mistake", ["commands-not-zstd", "commands-too-large"])
def test_bad_ones_end_the_session(server, build_dir, mistake):
    assert "malformed compressed commands" in server.check(build_dir / "tests/content/bad_parcels", mistake)
