"""A server behind a relay. Both ends take the link for a slow one, whatever they would measure on a busy machine."""

import contextlib
import hashlib
import json
import subprocess
import time

from launchers import PATIENCE_SECONDS, ThroughOutboard, clean_environment, run_to_end

MIB = 1 << 20
OVERHEAD = 50_000  # the session's own messages
SLOW = "20000000"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def sealed(piece):
    """The name and bytes that docs/internals/cache.md gives a piece, by another library's cipher."""
    digest = hashlib.sha256(piece).digest()
    cipher = ["openssl", "enc", "-aes-256-ctr", "-K", digest.hex(), "-iv", "00" * 16]
    encrypted = subprocess.run(cipher, input=piece, capture_output=True, check=True).stdout
    return hashlib.sha256(b"outboard cache name" + digest).hexdigest(), encrypted


def content_of(entry):
    with contextlib.suppress(FileNotFoundError):  # the worker removes one that is damaged
        return entry.read_bytes()
    return None


class CachingServer(ThroughOutboard):
    def __init__(self, build_dir, on_gpu, folder, cache, settings, server_env, link):
        variables = {f"OUTBOARD_{name.upper()}": value for name, value in settings.items()} | server_env
        self.link = link
        self.pace = {"OUTBOARD_TEST_LINK_RATE": settings.get("test_link_rate", SLOW)}
        super().__init__(build_dir, on_gpu, folder, {"OUTBOARD_CACHE_DIR": str(cache)} | self.pace | variables)
        self.cache, self.mover = cache, build_dir / "tests/content/mover"

    def __enter__(self):
        super().__enter__()
        command = [self.build_dir / "bin/slow_link", "0", self.address.split(":")[1], *map(str, self.link)]
        self.relay = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self.address = f"127.0.0.1:{int(self.relay.stdout.readline())}"
        return self

    def __exit__(self, *_):
        with self.relay:
            self.relay.terminate()
        super().__exit__()

    def command(self, *command):
        return super().command("env", *(f"{name}={value}" for name, value in self.pace.items()), *command)

    def entries(self):
        return sorted(self.cache.glob("content/*/v2/" + "[0-9a-f]" * 64))

    def move(self, *steps, env=None):
        """Runs mover.c, which checks every byte. Returns how many it sent."""
        assert self.check(self.mover, *steps, env=env) == "ok\n"
        return self.report["bytes_sent"]

    @contextlib.contextmanager
    def pausing(self, *steps):
        """The body runs at the step `pause`."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(self.command(self.mover, *steps), env=clean_environment(), **pipes) as program:
            try:
                assert program.stdout.readline() == "paused\n", self.server_log()
                yield program
                assert program.communicate("\n", PATIENCE_SECONDS)[0] == "ok\n", self.server_log()
            finally:
                program.terminate()

    def fill(self, *steps, until):
        """As `move`, but the session lasts until the worker, which writes in the background, has got that far.
        `until` is a condition, or a count of entries."""
        with self.pausing(*steps, "pause"):
            wait_until(until if callable(until) else lambda: len(self.entries()) == until)
        return self.report["bytes_sent"]

    def cli(self, *arguments):
        return run_to_end([self.outboard, "cache", *arguments, "--cache-dir", self.cache], clean_environment())

    def listing(self, *arguments):
        return json.loads(self.cli(*arguments, "--json").stdout)
