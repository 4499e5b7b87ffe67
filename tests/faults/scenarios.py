"""The main paths. Each scenario is played while a fault is armed, and then shows that all is well again."""

import secrets
import shutil
import signal
from dataclasses import dataclass

from stage import Promises, require

FAST_LINK, SLOW_LINK = "100000000000", "20000000"


def require_served(ended):
    require(ended.status == 0 and not ended.numbers("failed"), "the next client is served")
    return ended


@dataclass
class GpuScenario:
    name: str
    steps: str
    runs: int = 1
    link_rate: str = FAST_LINK
    run_options: tuple[str, ...] = ()
    is_relayed: bool = False
    is_unix: bool = False
    has_linked_key: bool = False  # which is hidden from workers only if the link is followed
    next_steps: str = "start module launches"

    def prepare(self, stage):
        """Returns the server's options."""
        stage.environment["OUTBOARD_TEST_LINK_RATE"] = self.link_rate
        if self.has_linked_key:
            target, link = stage.home / "elsewhere", stage.home / ".config/outboard/key"
            target.touch(0o600)
            target.write_text(secrets.token_hex(32))
            link.parent.mkdir(parents=True)
            link.symlink_to(target)
        if self.is_unix:
            stage.listen = stage.environment["OUTBOARD_SERVER"] = f"unix://{stage.folder}/s"
        if self.is_relayed:
            stage.start_relay()
        return []

    def play(self, trial):
        stage = trial.stage
        options = [option.format(home=stage.home) for option in self.run_options]
        for _ in range(self.runs):
            trial.judge(stage.finish(stage.start_gpu_work(self.steps, *options)))
            stage.wait_for_workers()

    def recover(self, trial):
        require_served(trial.stage.finish(trial.stage.start_gpu_work(self.next_steps)))
        trial.stage.wait_for_workers()


class KeysScenario(GpuScenario):
    """One key is revoked. Another has room for one context and one `hold`, so its next client shows that its account
    is back at zero."""

    def prepare(self, stage):
        stage.keys = {}
        for name in "ada", "bo":
            adding = stage.start("key", stage.outboard, "key", "add", name, "--memory", "900M")
            require(stage.finish(adding).status == 0, "a key is added")
            stage.keys[name] = ["--key-file", adding.stem.with_suffix(".out")]
        stage.run_options = stage.keys["ada"]
        return super().prepare(stage)

    def play(self, trial):
        trial.judge(trial.stage.command("key", "revoke", "bo"))
        super().play(trial)

    def recover(self, trial):
        stage = trial.stage
        require_served(stage.finish(stage.start_gpu_work("start module hold")))
        if trial.clients and trial.clients[0].status == 0:
            require("wrong key" in stage.command("run", *stage.keys["bo"], "--", "true").err, "the key is revoked")


@dataclass
class StoreScenario:
    name: str
    steps: str  # with a comma between two clients
    files = None  # a folder of snapshots at generation 2 to start from, if any

    def prepare(self, stage):
        stage.promises = Promises(saved=2 if self.files else 0)
        if self.files:
            shutil.copytree(self.files, stage.home / "store")
        return ["--store-dir", stage.home / "store"]

    def play(self, trial):
        for steps in self.steps.split(", "):
            trial.judge(trial.stage.finish(trial.stage.start_store_work(steps)))

    def recover(self, trial):
        stage = trial.stage
        for ended in trial.clients:
            stage.promises.note(ended, store_died=trial.store_died())
        stage.promises.note(require_served(stage.finish(stage.start_store_work("open get"))))
        trial.require_no_descriptor_leak()
        stage.stop_server(signal.SIGKILL)
        stage.promises.note_restart()
        require(stage.serve(*trial.server_options), "the server starts again")
        stage.promises.note(require_served(stage.finish(stage.start_store_work("open get"))))


CACHED = "start module launches pieces"
SAVING = StoreScenario("saving", "open get put share table snapshot table put, open get")
RESTARTED = StoreScenario(
    "restarted", "open get list put send prefetch snapshot pin round bulk get table sync table send sync snapshot put"
)

# A site is tried in the first scenario that reaches it, so the cheap ones come first.
SCENARIOS = [
    GpuScenario("start", "start module launches", has_linked_key=True),
    GpuScenario("calls", "start module small events host graph shared pitched threads hold"),
    KeysScenario("keys", "start module hold graph"),
    GpuScenario("weights", "start module store"),
    GpuScenario("unix", "start module launches small", is_unix=True),
    GpuScenario("summary", "start module launches", run_options=("--report", "{home}/r", "--trace", "{home}/t")),
    GpuScenario("large", "start large"),
    GpuScenario("cache", CACHED, runs=2, link_rate=SLOW_LINK, next_steps=CACHED),
    GpuScenario("resume", "start module cut launches", is_relayed=True),
    SAVING,
    RESTARTED,
]
