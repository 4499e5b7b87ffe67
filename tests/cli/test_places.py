"""`--stats` and `--report` name the places in a program that wait, and count the waits that are outside any call."""

import json
import re
import sys
import textwrap

import pytest
from stats_rig import PRELUDE, run, seconds_by_cause, slow_link

ROUND_TRIP = 0.02
STEPS = 20


@pytest.fixture
def python(remote, tmp_path):
    """Runs the lines after the prelude. Gives stderr, and the report's places by the comment on their own line."""

    def run_python(text, *flags, name="program.py"):
        (tmp_path / name).write_text(PRELUDE + textwrap.dedent(text))
        command = remote.foreign(sys.executable, tmp_path / name)
        environment = {"PYTHONPATH": str(tmp_path / "site-packages"), "PYTHONUTF8": "1"}
        done = run(remote, "--stats", "--report", tmp_path / "out.json", *flags, *command, env=environment)
        assert done.returncode == 0, done.stderr
        places = json.loads((tmp_path / "out.json").read_text())["places"]
        sources = [(place["own"] or {}).get("source") or "" for place in places]
        return done.stderr, {text.rpartition("# ")[2]: place for text, place in zip(sources, places, strict=True)}

    return run_python


def install(tmp_path, name, text):
    path = tmp_path / "site-packages" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def test_a_file_with_an_odd_name_is_named_on_one_line(python):
    said, _ = python("def step(): work(), held.cuCtxSynchronize()\nfor _ in range(20): step()", name="tränen\n.py")
    assert f"/tränen?.py:{PRELUDE.count(chr(10)) + 1}  in step\n" in said


def test_python_lines_are_named_with_and_without_the_gil(python, tmp_path):
    said, places = python(
        """\
        def step():
            work(), released.cuCtxSynchronize()  # released
            for _ in range(2): work(), held.cuCtxSynchronize()  # held
        for _ in range(20): step()
        """
    )
    line = PRELUDE.count("\n") + 2
    source = "work(), released.cuCtxSynchronize()  # released"
    own = {"file": f"{tmp_path}/program.py", "line": line, "offset": None, "function": "step", "source": source}
    assert (places["released"]["own"], places["released"]["library"]) == (own, None)
    assert [places[mark]["round_trips"] for mark in ("released", "held")] == [20, 40]
    assert places["held"]["call"] == "cuCtxSynchronize"
    assert re.search(rf" s +20 +{re.escape(f'{tmp_path}/program.py:{line}  {source}')}$", said, re.M), said


def test_a_line_that_calls_nvml_is_named(python):
    _, places = python('ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2()  # start')
    assert (places["start"]["call"], places["start"]["round_trips"] > 0) == ("nvmlInit_v2", True)


def test_a_thread_with_no_python_gets_the_line_that_waits_for_it(python):
    _, places = python(
        """\
        def in_native_thread(function):
            thread = ctypes.c_ulong()
            libc.pthread_create(ctypes.byref(thread), None, function, context), libc.pthread_join(thread, None)  # join
        def train():
            released.cuCtxSetCurrent(context)
            for _ in range(20):
                work(), released.cuCtxSynchronize()  # own
            for _ in range(20):
                work(), in_native_thread(released.cuCtxSynchronize_v2)
        trainer = threading.Thread(target=train)
        trainer.start(), trainer.join()
        """
    )
    assert (places["join"]["round_trips"], places["join"]["in_another_thread"]) == (20, True)
    assert (places["own"]["round_trips"], places["own"]["in_another_thread"]) == (20, False)


def test_a_gil_that_is_held_until_the_call_returns_is_no_deadlock(python):
    """As when a library's mutex is held around the call, and the GIL's holder waits for that mutex."""
    _, places = python(
        """\
        for _ in range(30):
            thread = ctypes.c_ulong()
            work(), ctypes.PyDLL(None).pthread_create(ctypes.byref(thread), None, held.cuCtxSynchronize_v2, context)
            ctypes.PyDLL(None).pthread_join(thread, None)
        work(), released.cuCtxSynchronize()  # after
        """
    )
    assert places["after"]["round_trips"] == 1


def test_python_may_fork_and_end_while_threads_wait(python):
    _, places = python(
        """\
        def keep_waiting(library):
            released.cuCtxSetCurrent(context)
            while True: work(), library.cuCtxSynchronize()  # daemon
        for library in (released, released, held):
            threading.Thread(target=keep_waiting, args=[library], daemon=True).start()
        for _ in range(5):
            [[] for _ in range(20000)], time.sleep(0.02)
            assert os.waitpid(os.fork() or os._exit(0), 0)[1] == 0
        """
    )
    assert places["daemon"]["round_trips"] > 0


def test_a_known_pattern_in_a_library_gets_its_advice(python, tmp_path):
    install(
        tmp_path,
        "transformers/trainer.py",
        """\
        def train(torch):
            for _ in range(20):
                if (
                    torch.isnan(1)
                ): pass
                torch.other(
                    1
                )
        """,
    )
    install(tmp_path, "bitsandbytes/optim.py", "def step(wait):\n    for _ in range(20): wait()\n")
    for package in ("transformers", "bitsandbytes"):  # so that they hide installed ones
        install(tmp_path, f"{package}/__init__.py", "")
    program = """\
        import functools, types, bitsandbytes.optim, transformers.trainer
        def waits(): return functools.partial(next, map(released.cuCtxSynchronize_v2, map(
            functools.partial(max, context.value), map(released.cuMemsetD8_v2, [word] * 20, [1] * 20, [4] * 20))))
        released.cuCtxSynchronize_v2.argtypes = [ctypes.c_void_p]
        transformers.trainer.train(types.SimpleNamespace(isnan=waits(), other=waits()))  # train
        bitsandbytes.optim.step(waits())  # step
        """
    said, places = python(program)
    number = re.search(r" 20 (\[\d\])   transformers/trainer.py:4  torch.isnan\(1\)$", said, re.M)[1]
    assert re.search(r" 20       transformers/trainer.py:6  torch.other\(1\)$", said, re.M), said
    assert re.search(r" 40     \S+program.py:\d+  transformers.trainer.train", said), said
    assert "logging_nan_inf_filter=False" in said.partition(f"outboard: {number} ")[2].partition("outboard: [")[0]
    assert "--relaxed" in places["step"]["advice"]
    assert "--relaxed" not in python(program, "--relaxed")[0]


def test_native_code_is_named_by_its_symbol(remote, build_dir):
    """The CUDA runtime is linked into this program, and its frames are passed over."""
    remote.check(build_dir / "examples/saxpy")
    (read,) = [place for place in remote.report["places"] if place["call"].startswith("cuMemcpyDtoH")]
    assert (read["own"]["function"], read["own"]["line"], read["library"]) == ("main", None, None)
    assert read["own"]["file"] == str((build_dir / "examples/saxpy").resolve())
    assert sum(place["round_trips"] for place in remote.report["places"]) == remote.report["round_trips"]


def test_nothing_is_looked_up_unless_asked(remote, tmp_path):
    program = PRELUDE + "work(), released.cuCtxSynchronize(), os.system(f'cat /proc/{os.getpid()}/task/*/comm')"
    threads = {
        flags: run(remote, *flags, *remote.foreign(sys.executable, "-c", program)).stdout.split()
        for flags in [(), ("--stats",)]
    }
    assert ["ob-python" in names for names in threads.values()] == [False, True]


@pytest.mark.parametrize(
    ("subject", "call", "least", "most"),
    [
        ("sleeps_until_host_functions", "(host functions)", 0.4, None),
        ("sleeps_until_slow_kernels", "(host functions)", 0.4, 0.5),
        ("sleeps_until_slow_kernels_after_a_hiccup", "(host functions)", 0.4, 0.5),
        ("sleeps_past_host_functions", "(host functions)", 0, 0.1),
        ("polls_events", "cuEventQuery", 0.25, None),
        ("synchronizes_behind_host_functions", "cuCtxSynchronize", 0.7, None),
    ],
)
def test_delays_outside_round_trips_are_counted(remote, build_dir, tmp_path, subject, call, least, most):
    """`least` is in round trips a step, and `most` a share of the whole time. Both leave room for a loaded machine."""
    words = ["--stats", "--report", tmp_path / "out.json", build_dir / "tests/contract/contract", subject]
    with slow_link(remote, int(ROUND_TRIP * 1e6)) as address:
        done = run(remote, *words, address=address)
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    lost = sum(place["link_seconds"] for place in report["places"] if place["call"] == call)
    seconds = seconds_by_cause(done.stderr)
    print(lost / STEPS / ROUND_TRIP, done.stderr)
    assert least * STEPS * ROUND_TRIP <= lost <= (most or 1) * sum(seconds.values())
    assert seconds["network"] + seconds["transfers"] >= lost
