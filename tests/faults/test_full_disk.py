"""All that Outboard writes lies on a small file system of the test's own, which fills."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
from scenarios import CACHED, SLOW_LINK, require_served
from stage import GAVE_UP, Promises, Stage

PAGE, SIZE = os.sysconf("SC_PAGE_SIZE"), 8 << 20
NO_SPACE = "No space left on device"
ENTRIES = ".cache/outboard/content/*/v[0-9]/" + "?" * 64


class SmallDisk:
    """A tmpfs over the stage's home, in a mount namespace that all its processes enter."""

    def __init__(self, stage):
        self.stage = stage
        script = f'mount -t tmpfs -o size={SIZE} small "$0" && echo mounted && exec sleep infinity'
        holder = stage.start("disk", "unshare", "--map-root-user", "--mount", "sh", "-c", script, stage.home)
        stage.wait(lambda: stage.so_far(holder).out or holder.poll() is not None, "the mount ends")
        if holder.poll() is not None:
            pytest.skip(f"cannot mount a tmpfs: {stage.so_far(holder).err}")
        stage.prefix = ["nsenter", "--preserve-credentials", "--user", "--mount", "--target", str(holder.pid)]
        self.root = Path(f"/proc/{holder.pid}/root{stage.home}")
        assert shutil.disk_usage(self.root).total == SIZE

    def leave(self, pages):
        with open(self.root / "ballast", "wb", buffering=0) as ballast:
            ballast.truncate(ballast.write(bytes(SIZE)) - pages * PAGE)

    def free(self):
        os.truncate(self.root / "ballast", 0)  # an unlinked file would last as long as any Landlock rule for it

    def files(self):
        return {str(path.relative_to(self.root)): path.read_bytes() for path in self.root.rglob("*") if path.is_file()}

    @contextlib.contextmanager
    def full_and_unchanged(self, pages=0):
        self.leave(pages)
        before = self.files()
        yield
        assert self.files() == before
        self.free()


@pytest.fixture
def stage(build_dir, on_gpu, tmp_path):
    if on_gpu:
        pytest.skip("uses no GPU")
    with Stage(build_dir, tmp_path) as stage:
        stage.disk = SmallDisk(stage)
        yield stage
        print(stage.transcript())
        stage.require_no_sanitizer_report()


def test_a_key_is_made_whole_or_not_at_all(stage):
    with stage.disk.full_and_unchanged():
        assert not stage.serve()
    assert NO_SPACE in stage.so_far(stage.server).err
    assert stage.serve()
    assert stage.command("key", "add", "ada").status == stage.command("key", "add", "cy").status == 0
    for change in ("add", "bo"), ("revoke", "ada"):
        with stage.disk.full_and_unchanged():
            ended = stage.command("key", *change)
        assert (ended.status, ended.out, NO_SPACE in ended.err) == (1, "", True)
    stage.stop_server()


@pytest.mark.parametrize("pages", [0, 2, 300])
def test_sessions_go_on_without_their_cache_answers_and_log(stage, pages):
    stage.environment["OUTBOARD_TEST_LINK_RATE"] = SLOW_LINK
    log = stage.disk.root / "log"
    assert stage.serve(log=log)
    stage.wait(lambda: "serving 1 GPU" in log.read_text(), "the server finds its GPU")
    os.truncate(log, PAGE - 1)

    def work():
        require_served(stage.finish(stage.start_gpu_work(CACHED)))
        stage.wait_for_workers()

    stage.disk.leave(pages)
    work()
    work()
    assert pages > 0 or "ended" not in log.read_text()
    stage.disk.free()
    work()
    assert "session 3 of owner ended" in stage.wait(lambda: "3 of" in log.read_text() and log.read_text(), "a line")
    assert any(file.stat().st_size for file in stage.disk.root.glob(".cache/outboard/content/*/answers/*"))
    stage.wait(lambda: work() or any(stage.disk.root.glob(ENTRIES)), "caching")
    stage.stop_server()


def test_a_save_that_does_not_fit_keeps_the_last_one_and_is_made_once_it_does(stage):
    options, promises = ("--store-dir", stage.home / "store"), Promises()

    def work(steps):
        ended = stage.finish(stage.start_store_work(steps))
        promises.note(ended)
        return ended

    def saved():
        return {name: content for name, content in stage.disk.files().items() if name.startswith("store/") and content}

    assert stage.serve(*options)
    require_served(work("open get put snapshot"))
    for pages, step in (0, "snapshot"), (1, "sync"), (100, "snapshot"), (0, "share"):
        stage.disk.leave(pages)
        before, ended = saved(), work(f"open get put {step}")
        assert ended.status == GAVE_UP and NO_SPACE in ended.out and saved() == before
        stage.disk.free()
        require_served(work("open get sync"))
    stage.disk.leave(0)
    require_served(work("open get put"))
    stage.server.terminate()
    stopped = stage.finish(stage.server)
    assert stopped.status == 1 and "are lost" in stopped.err
    promises.note_restart()
    assert stage.serve(*options)
    reopened = work("open get")
    assert reopened.numbers("read") == [5] and "may have lost" in reopened.err
    stage.disk.free()
    require_served(work("open get put share snapshot"))
    stage.stop_server()


@pytest.mark.parametrize("ending", ["snapshot", ""], ids=["for a snapshot", "for a stop"])
def test_the_cache_gives_way_to_the_store(stage, ending):
    stage.environment["OUTBOARD_TEST_LINK_RATE"] = SLOW_LINK
    options = "--store-dir", stage.home / "store"

    def entries():
        return list(stage.disk.root.glob(ENTRIES))

    def fill_cache():
        require_served(stage.finish(stage.start_gpu_work(CACHED)))
        stage.wait_for_workers()
        return sum(each.stat().st_size for each in entries()) > 700 << 10

    assert stage.serve(*options)
    stage.wait(fill_cache, "caching")
    stage.disk.leave(0)
    require_served(stage.finish(stage.start_store_work(f"open get put {ending}")))
    stage.stop_server()
    assert not entries() and stage.serve(*options)
    reopened = require_served(stage.finish(stage.start_store_work("open get")))
    assert (reopened.numbers("read"), reopened.err) == ([1], "")
    stage.stop_server()


@pytest.mark.parametrize("option", ["--report", "--trace"])
def test_a_summary_that_does_not_fit_keeps_the_last_one(stage, option):
    assert stage.serve("--no-cache")
    require_served(stage.finish(stage.start_gpu_work("start", option, stage.home / "summary")))
    with stage.disk.full_and_unchanged():
        ended = stage.finish(stage.start_gpu_work("start module launches", option, stage.home / "summary"))
    assert (ended.status, "did launches" in ended.out, NO_SPACE in ended.err) == (1, True, True)
    stage.stop_server()


def test_a_trace_whose_events_do_not_fit_says_that_it_is_cut_short(stage):
    assert stage.serve("--no-cache")
    stage.environment["TMPDIR"] = str(stage.home)
    stage.disk.leave(1)
    trace = stage.folder / "trace"
    ended = require_served(stage.finish(stage.start_gpu_work("start module small launches events", "--trace", trace)))
    assert json.loads(trace.read_text())["traceEvents"]
    assert "the folder for temporary files is full" in ended.err
    stage.stop_server()
