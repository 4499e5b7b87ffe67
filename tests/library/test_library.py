"""liboutboard.so as a user meets it."""

import subprocess


def test_the_example_gets_its_reply(build_dir):
    assert subprocess.check_output([build_dir / "examples/messages"]) == b"reply to greeting 1: HELLO, WORLD!\n"
