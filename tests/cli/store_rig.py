"""Clients of the tensor store under `outboard serve`."""

import os
import re
from pathlib import Path

from cli_rig import children, is_gone, process_name

CLOSED, REFUSED, NOT_FOUND, FULL, DISK, DENIED, TRAINER = 3, 5, 16, 19, 20, 21, 22


class Client:
    def __init__(self, rig, *space_and_owner, key=None):
        program = rig.build_dir / "tests/store/store_client"
        self.process = rig.start(program, *space_and_owner, env={"OUTBOARD_KEY": key} if key else None)
        self.opening = self.hear()

    def say(self, line):
        print(line, file=self.process.stdin, flush=True)

    def hear(self):
        """A number, or a failure's result and message."""
        result, _, rest = self.process.stdout.readline().partition(" ")
        return int(rest) if result == "ok" else (int(result), rest)

    def __call__(self, line):
        self.say(line)
        return self.hear()

    def warning(self):
        """Ends it, and returns its stderr."""
        return self.process.communicate(timeout=60)[1]


def assert_fails(answer, result, words):
    assert answer[0] == result and words in answer[1], answer


def store_process(served):
    return [pid for pid in children(served.process.pid) if process_name(pid) == "outboard-store" and not is_gone(pid)]


def add_key(rig, name, *terms):
    made = rig.cli("key", "add", name, *terms)
    return re.search(r"\b[0-9a-f]{64}\b", made.stdout).group()


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
