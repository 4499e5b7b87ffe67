"""The line that a job ends with when it lost much of its time to the link, or when its PyTorch has no CUDA."""

import contextlib
import re
import subprocess
import sys

import pytest
from launchers import clean_environment
from stats_rig import PRELUDE, command, run, slow_link

LOSS = re.compile(r"outboard: this job lost (\d+) of its (\d+) s to the link, mostly in round trips; .*--stats.*\n")


def test_a_job_that_lost_much_says_so_once(remote, tmp_path):
    """The jobs run side by side, since each must take over ten seconds."""

    def program(seconds, then="pass"):
        text = f"end = time.monotonic() + {seconds}\nwhile time.monotonic() < end: work(), held.cuCtxSynchronize()\n"
        return remote.foreign(sys.executable, "-c", PRELUDE + text + then)

    twice = ["sh", "-c", '"$@" & "$@"; wait; echo last >&2', "sh"]
    jobs = {
        "alone": program(12),
        "killed": program(12, "os.kill(os.getpid(), 9)"),
        "two processes": [*twice, *program(12)],
        "with a report": ["--report", tmp_path / "report", *program(12)],
        "with stats": ["--stats", *program(12)],
        "briefly": program(1, "time.sleep(10)"),
        "briefly, side by side": [*twice, *program(5)],
    }
    with contextlib.ExitStack() as stack:
        started = {}
        for name, words in jobs.items():
            words = command(remote, *words, address=stack.enter_context(slow_link(remote, 200_000)))
            stderr = stack.enter_context(open(tmp_path / name, "w")) if name == "alone" else subprocess.PIPE
            started[name] = subprocess.Popen(words, env=clean_environment(), stderr=stderr, text=True)
        started["alone"].wait()
        said = {"alone": (tmp_path / "alone").read_text()}  # so the line came before the command's end
        said |= {name: process.communicate()[1] for name, process in started.items() if name != "alone"}
    for name in ("alone", "killed", "two processes", "with a report"):
        found = LOSS.fullmatch(said[name].removeprefix("last\n"))
        assert found and 10 <= int(found[1]) <= int(found[2]), said
    assert not LOSS.search(said["with stats"])
    assert (said["briefly"], said["briefly, side by side"]) == ("", "last\n")


def test_a_reader_sees_the_end_of_a_stderr_that_the_command_closed(remote):
    words = command(remote, "sh", "-c", "exec 2>&-; read line")
    with subprocess.Popen(words, env=clean_environment(), stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stderr.read() == b""
        assert process.poll() is None


@pytest.mark.parametrize(
    ("cuda", "program", "is_told"),
    [
        (None, "import torch.version", True),
        (None, "import torch.version; raise SystemExit(0)", True),
        ("13.0", "import torch.version", False),
        (None, "pass", False),
        (None, PRELUDE + "import torch.version", False),
    ],
    ids=["cpu only", "cpu only, exits", "with cuda", "not imported", "reaches cuda otherwise"],
)
def test_a_pytorch_without_cuda_is_named_once(remote, tmp_path, cuda, program, is_told):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()  # so that it hides an installed one
    (tmp_path / "torch/version.py").write_text(f"__version__ = '2.9.0+cpu'\ncuda = {cuda!r}\n")
    python = remote.foreign(sys.executable, "-c", program)
    for words in (python, ["sh", "-c", '"$@" && "$@"', "sh", *python]):
        done = run(remote, *words, env={"PYTHONPATH": str(tmp_path)})
        assert done.returncode == 0
        line = r"outboard: this job never used the GPU, because its PyTorch \(2.9.0\+cpu\) was built without CUDA; .*\n"
        assert re.fullmatch(line if is_told else "", done.stderr), done.stderr
