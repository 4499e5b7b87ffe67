"""What a profiler that is built on CUPTI sees. The scenes are in profiled.c."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from launchers import clean_environment, environment_for, run_to_end

STALL_NS = 30_000_000
HTOD, DTOH, DTOD = 1, 2, 8
PAGEABLE, PINNED, DEVICE = 1, 2, 3


class Profile:
    def __init__(self, output):
        self.records = defaultdict(list)
        for record in map(json.loads, output.splitlines()):
            self.records[record["kind"]].append(record)
        assert self.records["dropped"] == []
        self.operators = {each["correlation"]: each["number"] for each in self.records["operator"]}
        self.calls = {each["correlation"]: each for each in self.records["call"]}
        self.work = self.sorted("kernel", "copy", "memset")
        self.kernels = self.sorted("kernel")

    def sorted(self, *kinds):
        return sorted((each for kind in kinds for each in self.records[kind]), key=lambda each: each["start"])

    def operator_of(self, work):
        return self.operators.get(work["correlation"])

    def one(self, kind):
        (record,) = self.records[kind]
        return record


def folded(values):
    state = 0
    for value in values:
        state = (state * 31 + value) % 2**32
    return state


def check_each_kind(profile):
    stall, nothing, memset, *copies = profile.work
    assert [profile.operator_of(each) for each in profile.work] == [1, 2, 1, 3, 3, 3, None]
    assert stall["name"] == "stall" and stall["end"] - stall["start"] > 0.99 * STALL_NS
    assert [nothing[key] for key in ("name", "grid", "block", "shared")] == ["nothing", [2, 3, 4], [5, 6, 7], 128]
    assert (memset["bytes"], memset["value"]) == (4096, 7)
    assert [(each["bytes"], each["ends"], each["async"]) for each in copies] == [
        (4096, [HTOD, PINNED, DEVICE], 1),
        (2048, [DTOD, DEVICE, DEVICE], 1),
        (1024, [DTOH, DEVICE, PINNED], 1),
        (512, [HTOD, PAGEABLE, DEVICE], 0),
    ]
    ids = profile.one("ids")
    assert [each["stream"] == ids["stream"] for each in profile.work] == [True] * 6 + [False]
    assert {(each["device"], each["context"]) for each in profile.work} == {(0, ids["context"])}
    assert all(before["end"] <= after["start"] for before, after in itertools.pairwise(profile.work))


def check_clock(profile, slack_ns):
    """Work runs after its call began, and before the last synchronize returned."""
    finished = profile.records["mark"][-1]["start"]
    for each in profile.work:
        assert profile.calls[each["correlation"]]["start"] - slack_ns < each["start"] <= each["end"]
        assert each["end"] < finished + slack_ns


def slow_down(launcher, microseconds):
    command = [launcher.build_dir / "bin/slow_link", "0", launcher.address.split(":")[1], str(microseconds)]
    relay = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    launcher.address = f"127.0.0.1:{int(relay.stdout.readline())}"
    return relay


@pytest.fixture
def relay(timed):
    with slow_down(timed, 40_000) as process:
        yield process
        process.terminate()


def test_kernels_copies_and_memsets_lie_under_their_operators(timed, profiled):
    check_each_kind(Profile(timed.check(*profiled, "each_kind")))


@pytest.mark.gpu
def test_nvidias_cupti_says_the_same_natively(direct, profiled):
    check_each_kind(Profile(direct.check(*profiled, "each_kind")))
    check_callbacks(Profile(direct.check(*profiled, "callbacks")))


@pytest.mark.parametrize("setting", ["OUTBOARD_RELAXED", "CUDA_LAUNCH_BLOCKING"])
def test_work_ends_within_the_profile_under_a_setting(timed, relay, profiled, setting):
    profile = Profile(timed.check(*profiled, "each_kind", env={setting: "1"}))
    check_each_kind(profile)
    check_clock(profile, 5_000_000)


def test_times_are_by_the_clients_clock(timed, relay, profiled):
    apart = ["unshare", "--user", "--map-root-user", "--time", "--monotonic", "100000"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"], check=False).returncode != 0:
        pytest.skip("this machine gives no process a clock of its own")
    done = run_to_end([*apart, *timed.command(*profiled, "each_kind")], clean_environment())
    assert done.returncode == 0, done.stderr
    profile = Profile(done.stdout)
    check_each_kind(profile)
    check_clock(profile, 5_000_000)


def test_a_profile_from_before_cuinit_has_every_kernel_and_costs_no_round_trips(timed, relay, profiled):
    round_trips = []
    for count in (10, 5000):
        profile = Profile(timed.check(*profiled, "many", str(count)))
        assert [profile.operator_of(each) for each in profile.kernels] == list(range(1, count + 1))
        assert all(before["end"] <= after["start"] for before, after in itertools.pairwise(profile.kernels))
        assert profile.one("folded")["value"] == folded(range(count))
        round_trips.append(timed.report["round_trips"])
    assert round_trips[1] <= round_trips[0]


def test_nothing_is_sent_or_timed_once_it_has_stopped(timed, profiled):
    def traffic(scene, count):
        assert Profile(timed.check(*profiled, scene, str(count), env={"OUTBOARD_NO_COMPRESSION": "1"})).work == []
        return timed.report["bytes_sent"], timed.report["bytes_received"]

    def for_each_launch(scene):
        traffic(scene, 0)  # fills the caches
        return [(many - few) // 2000 for few, many in zip(traffic(scene, 1), traffic(scene, 2001), strict=True)]

    (sent, received), (sent_unprofiled, _) = for_each_launch("afterwards"), for_each_launch("unprofiled")
    assert sent < sent_unprofiled + 12 and received < 8  # a correlation takes 16 bytes, and a record over 100


def check_threads(profile, count):
    assert sorted((profile.operator_of(each), each["grid"][0]) for each in profile.kernels) == [
        (thread, thread) for thread in range(1, 5) for _ in range(count)
    ]
    assert (
        len({(profile.operator_of(each), profile.calls[each["correlation"]]["thread"]) for each in profile.work}) == 4
    )


def test_each_thread_has_its_own_operators(timed, profiled):
    check_threads(Profile(timed.check(*profiled, "threads", "300")), 300)


def test_threads_do_not_race(serve, profiled, plain_test_driver):
    shim = plain_test_driver / "tests/threads/libcuda.so.1"
    runtime = re.search(rb"libtsan\.so\.\d+", shim.read_bytes()).group().decode()
    preloaded = f"LD_PRELOAD={runtime}:{plain_test_driver}/lib/outboard/liboutboard_cupti.so"
    prefix = [
        "env",
        "OUTBOARD_TEST_PAUSES=1",
        preloaded,
        f"LD_LIBRARY_PATH={shim.parent}",
        "TSAN_OPTIONS=halt_on_error=1",
    ]
    if subprocess.run(["setarch", "-R", "true"], check=False).returncode == 0:  # as in tests/threads
        prefix = ["setarch", "-R", *prefix]
    check_threads(Profile(serve().check(*prefix, *profiled, "threads", "100")), 100)


def test_a_graphs_work_lies_under_the_operator_that_launched_it(timed, profiled):
    profile = Profile(timed.check(*profiled, "graphs"))
    assert profile.one("captured")["nodes"] == 3 and profile.one("folded")["value"] == folded([1, 1, 2])
    for number in (1, 2, 3):
        work = [each for each in profile.work if profile.operator_of(each) == number]
        names = [each.get("name", each["kind"]) for each in work]
        assert names == ["stall", "memset", "fold"] or (number == 3 and names == ["CUDA graph"])
        assert sum(each["end"] - each["start"] for each in work) > 0.99 * STALL_NS


def test_work_is_on_the_device_that_the_program_knows(serve, profiled):
    first, second = serve(CUDA_VISIBLE_DEVICES="0"), serve(CUDA_VISIBLE_DEVICES="0")
    servers = ["--server", f"{first.address},{second.address}", "--key-file", f"{first.folder}/key,{second.folder}/key"]
    done = run_to_end([first.outboard, "run", *servers, "--", *profiled, "devices"], clean_environment())
    assert done.returncode == 0, done.stderr
    profile = Profile(done.stdout)
    assert [(profile.operator_of(each), each["device"]) for each in profile.kernels] == [(1, 0), (2, 1)]


@pytest.mark.parametrize(
    ("scene", "names"),
    [("reset", ["stall", "fold"]), ("fault", ["stall"]), ("forked", ["stall"])],
)
def test_a_profile_survives(timed, profiled, scene, names):
    profile = Profile(timed.check(*profiled, scene, env=environment_for(scene)))
    assert [each["name"] for each in profile.kernels][: len(names)] == names


def test_a_cut_loses_no_record(timed, relay, profiled):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(timed.command(*profiled, "paced", "500"), env=clean_environment(), **pipes) as program:
        output = ""
        for line in program.stdout:
            output += line
            if "launched" in line:
                relay.send_signal(signal.SIGUSR1)
                print(file=program.stdin, flush=True)
        assert program.wait() == 0 and "dropped" in program.stderr.read()
    profile = Profile(output)
    assert [profile.operator_of(each) for each in profile.kernels] == [*range(1, 501)] * 2


def check_callbacks(profile):
    good, bad = profile.records["callback"]
    assert [good[key] for key in ("function", "name", "block", "result")] == ["cuLaunchKernel", "fold", 1, 0]
    assert [bad[key] for key in ("name", "block", "result")] == ["nothing", 5000, 1]
    assert [each["correlation"] == good["correlation"] for each in profile.kernels] == [True, False]


def test_a_subscriber_is_called_around_each_launch(timed, profiled):
    check_callbacks(Profile(timed.check(*profiled, "callbacks")))


def test_what_is_not_supported_names_itself_once(serve, profiled):
    done = serve().run(*profiled, "refusals")
    assert done.returncode == 0, done.stderr
    assert done.stderr.splitlines() == [
        "outboard: cuptiActivityEnableLatencyTimestamps is not supported on a remote GPU",
        "outboard: cuptiActivityEnable for CUpti_ActivityKind 30 is not supported on a remote GPU",
    ]


@pytest.fixture
def with_cupti(serve, build_dir, on_gpu):
    if on_gpu:
        pytest.skip("uses the test driver: run make test")
    both = build_dir / "test-driver/libdriver_with_cupti.so"
    return serve(both, driver=both)


def test_a_session_that_cupti_has_timed_stays_on_the_gpu(with_cupti, profiled):
    assert "returned 801" in with_cupti.run(*profiled, "parked").stderr
    assert "stays on the GPU: CUPTI has timed its kernels" in with_cupti.server_log()


def test_a_profile_with_events_survives_parking(serve, profiled):
    assert [each["name"] for each in Profile(serve().check(*profiled, "parked")).kernels] == ["stall", "fold"]


def test_the_servers_cupti_is_used_if_it_has_one(with_cupti, profiled):
    profile = Profile(with_cupti.check(*profiled, "threads", "1500"))
    check_threads(profile, 1500)
    assert {each["name"] for each in profile.kernels} == {"from CUPTI"}
    assert all(abs(each["end"] - each["start"] - 1234) <= 2 for each in profile.kernels)


def test_events_take_over_from_a_cupti_that_fails(serve, profiled, tmp_path):
    (tmp_path / "libcupti.so").write_text("no library")
    launcher = serve(tmp_path / "libcupti.so")
    check_each_kind(Profile(launcher.check(*profiled, "each_kind")))
    assert re.search(r"cannot time kernels with \S+/libcupti.so \(.*too short\)", launcher.server_log())


@pytest.mark.parametrize("name", ["missing", "."])
def test_a_cupti_that_is_no_file_is_refused(build_dir, tmp_path, name):
    serve = [build_dir / "bin/outboard", "serve", "--listen", "127.0.0.1:0", "--key-file", tmp_path / "key"]
    done = run_to_end([*serve, "--cupti", tmp_path / name], clean_environment())
    assert done.returncode != 0 and "give the file libcupti.so, or none" in done.stderr


def test_it_works_with_the_variables_of_outboard_env(serve, profiled):
    launcher = serve()
    printing = f"{launcher.outboard} env --server {launcher.address} --key-file {launcher.folder}/key"
    done = run_to_end(
        ["sh", "-c", f'eval "$({printing})" && exec "$@"', "sh", *profiled, "each_kind"], clean_environment()
    )
    assert done.returncode == 0, done.stderr
    check_each_kind(Profile(done.stdout))


def test_the_preloaded_library_needs_only_libc_and_comes_after_the_users(serve, plain_build):
    library = plain_build / "lib/outboard/liboutboard_cupti.so"
    needed = re.findall(r"NEEDED.*\[(\w+)", subprocess.check_output(["readelf", "--dynamic", library], text=True))
    assert set(needed) <= {"libc", "libdl", "ld"}
    maps = serve().check("sh", "-c", "echo $LD_PRELOAD; cat /proc/self/maps", env={"LD_PRELOAD": "libm.so.6"})
    assert maps.startswith(f"libm.so.6:{library}\n") and "libcuda" not in maps


@pytest.mark.parametrize("cuda", [12, 13])
def test_jax_finds_it_by_nvidias_name(serve, nvidias_cupti, plain_build, tmp_path, cuda):
    (tmp_path / "jax_plugins/other").mkdir(parents=True)
    (tmp_path / "jax_plugins/other/__init__.py").touch()
    program = f"""
import ctypes, jax_plugins.other
ctypes.CDLL({str(nvidias_cupti)!r})
print(ctypes.CDLL("libcupti.so.{cuda}").cuptiActivityEnableLatencyTimestamps(1))"""
    done = serve().run(sys.executable, "-c", program, env={"PYTHONPATH": os.fspath(tmp_path)})
    assert done.stdout == "27\n" and "is not supported on a remote GPU" in done.stderr


def test_a_trace_shows_the_gpus_work(timed, profiled, tmp_path):
    output = timed.check(*profiled, "unprofiled", "50", env={"OUTBOARD_TRACE": str(tmp_path / "trace.json")})
    assert Profile(output).one("folded")["value"] == folded(range(50))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    work = sorted(
        (each for each in events if tracks.get(each["tid"], "").startswith("GPU 0") and "ts" in each),
        key=lambda each: each["ts"],
    )
    assert [each["name"] for each in work] == ["Memset", "stall", *["fold"] * 50, "Memcpy DtoH"]
    wait = max((each for each in events if each["name"].startswith("cuMemcpyDtoH")), key=lambda each: each["ts"])
    assert work[1]["dur"] > 0.99 * STALL_NS / 1000 and work[1]["ts"] + 10_000 < wait["ts"] + wait["dur"]


def test_a_trace_and_a_profiler_both_get_the_work(timed, profiled, tmp_path):
    check_each_kind(Profile(timed.check(*profiled, "each_kind", env={"OUTBOARD_TRACE": str(tmp_path / "trace.json")})))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["name"] for each in events if each.get("cat") == "kernel"] == ["fold", "stall", "nothing", "fold"]


def test_an_instrumented_graph_hears_of_every_change(build_dir, on_gpu):
    """Or a profile would launch a graph as it was before the change."""
    if on_gpu:
        pytest.skip("a bundle has no generated sources")
    server = Path(__file__).parents[2] / "src/server"
    text = "".join(path.read_text() for path in (*server.rglob("*.c"), build_dir / "generated/server_calls.c"))
    used = set(re.findall(r"ob_driver\.(cuGraphExec\w+|cuGraphNodeSetEnabled)\(", text)) - {"cuGraphExecGetFlags"}
    assert len(used) > 5 and used <= set(
        re.findall(r"ROW\((\w+),", (server / "profile/instrumented_graph.c").read_text())
    )


def test_timing_changes_no_result(serve, build_dir, tmp_path, on_gpu):
    """Of the random programs of tests/differential."""
    if on_gpu:
        pytest.skip("uses the test driver: run make test")
    timed = serve()
    command = [build_dir / "tests/differential/differ", "1", "12"]
    assert timed.check(*command, env={"OUTBOARD_TRACE": str(tmp_path / "trace.json")}) == timed.check(*command)
    assert '"cat":"kernel"' in (tmp_path / "trace.json").read_text()
