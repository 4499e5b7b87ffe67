"""liboutboard.so as a user meets it."""

import re
import subprocess
from pathlib import Path


def test_the_example_gets_its_reply(build_dir):
    assert subprocess.check_output([build_dir / "examples/messages"]) == b"reply to greeting 1: HELLO, WORLD!\n"


def test_the_store_leaves_the_links_engine_alone_once_it_has_connected():
    """What the store needs beyond that belongs in include/outboard/link.h, where other programs have it too."""
    sources = list((Path(__file__).parents[2] / "src/store").rglob("*.[ch]"))
    assert {each.name for each in sources if re.search(r"\bob_link|library/library.h", each.read_text())} == {
        "handshake.c"
    }
