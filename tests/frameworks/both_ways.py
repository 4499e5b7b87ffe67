"""Runs one program natively and through Outboard at the same time."""

from concurrent.futures import ThreadPoolExecutor

import pytest


class BothWays:
    def __init__(self, direct, remote, *command, env=lambda way: {}):
        """`env` gives the environment for "native" or "remote"."""
        with ThreadPoolExecutor(1) as pool:
            native = pool.submit(direct.run, *command, env=env("native"))
            self.remote = remote.run(*command, env=env("remote"))
            self.native = native.result()
        self.server_log = remote.server_log()

    def expect(self, holds, what):
        if not holds:
            runs = {"native": self.native, "through Outboard": self.remote}
            shown = [f"--- {way}: status {run.returncode} ---\n{run.stdout}{run.stderr}" for way, run in runs.items()]
            pytest.fail("\n".join([f"expected {what}", *shown, self.server_log]), pytrace=False)

    def expect_status(self, status):
        self.expect(self.native.returncode == self.remote.returncode == status, f"status {status} both ways")

    def expect_same_output(self):
        self.expect(self.native.stdout == self.remote.stdout != "", "the same output both ways")
