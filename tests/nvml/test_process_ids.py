"""A client's processes appear under their own ids, and no process of a server under one that a client could have."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path

import pytest
from shared_server import Lab

HERE = Path(__file__).parent
MARK, NOT_FOUND = 10_000_000, -6


@pytest.fixture
def lab(build_dir, on_gpu, tmp_path):
    with contextlib.closing(Lab(build_dir, tmp_path.resolve(), on_gpu)) as made:
        made.set_figure("siblings", 64 << 20)
        yield made


def test_a_program_finds_its_own_memory(lab, direct):
    program = lab.launcher.foreign(sys.executable, HERE / "own_process_in_nvml.py")
    assert direct.check(*program, env={"OUTBOARD_TEST_GPU_FIGURES": str(lab.figures)}) == "ok\n"
    lab.open()
    done = lab.cli("run", "--", *program)
    assert done.stdout == "ok\n", f"{done.stderr}{lab.server.log.read_text()}"


def list_processes(lab, gpu, *pids, prefix=(), env=None):
    program = lab.launcher.foreign(sys.executable, HERE / "list_processes.py", gpu, *pids)
    done = lab.finish(*prefix, lab.outboard, "run", "--", *program, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_keys_processes_have_their_own_ids_and_all_others_are_marked(lab, on_gpu):
    lab.add_key("ada")
    lab.open()
    first, second, adas = (lab.puppet(key).process.pid for key in ("owner", "owner", "ada"))
    workers = [each["worker_pid"] for each in sorted(lab.sessions(), key=lambda each: each["session"])]
    seen = list_processes(lab, 0, os.getpid(), adas, MARK - 1, 5 * MARK)
    described = {int(pid): facts for pid, facts in seen["described"].items()}
    assert {pid for pid in seen["running"] if pid < MARK} == {first, second}, (seen, workers)
    assert MARK + workers[2] in seen["running"]
    assert described[first]["name"] == sys.executable
    assert described[os.getpid()]["start"] == described[adas]["start"] == NOT_FOUND
    assert described[MARK - 1] == described[5 * MARK] == {"name": NOT_FOUND, "start": NOT_FOUND}
    if on_gpu:
        assert "outboard" in described[MARK + workers[2]]["name"]
        return
    assert {pid for pid in seen["accounted"] if pid < MARK} == {first, second}
    shown = [first, second, MARK + workers[2]]
    assert [dict(seen["sampled"])[worker] for worker in workers] == shown
    assert [described[pid]["start"] for pid in shown] == workers
    assert described[shown[2]]["name"] == f"process {workers[2]} of the server"


def test_a_process_of_another_pid_namespace_is_marked(lab):
    apart = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if lab.finish(*apart, "true").returncode != 0:
        pytest.skip("cannot make a pid namespace")
    lab.open()
    lab.puppet()
    running = list_processes(lab, 0, prefix=apart)["running"]
    assert MARK + lab.sessions()[0]["worker_pid"] in running and min(running) > MARK


def test_each_server_has_its_own_mark(lab, on_gpu):
    if on_gpu:
        pytest.skip("needs a GPU for each server")
    both = {"OUTBOARD_SERVER": f"{lab.open().address},{lab.open().address}"}
    own = lab.puppet(env=both).process.pid
    for gpu in (0, 1):
        seen = list_processes(lab, gpu, env=both)
        assert {pid if pid == own else pid // MARK for pid in seen["running"]} == {own, gpu + 1}
        marked = max(seen["running"])
        assert seen["described"][str(marked)] == {
            "name": f"process {marked % MARK} of the server",
            "start": marked % MARK,
        }


@pytest.mark.gpu
def test_nvidias_smi_shows_a_program_under_its_own_id(lab):
    lab.open()
    own, (session,) = lab.puppet().process.pid, lab.sessions()
    for query in ["", "-q -d PIDS", "-q -x", "--query-compute-apps=name,pid --format=csv", "pmon -c 1 -s m -o DT"]:
        done = lab.cli("run", "nvidia-smi", *query.split())
        rows = "\n".join(line for line in done.stdout.splitlines() if re.search("(?i)outboard|pid|process id", line))
        numbers = set(map(int, re.findall(r"\b\d+\b", rows)))
        assert own in numbers and session["worker_pid"] not in numbers, f"{query}: {rows}\n{done.stderr}"


def test_every_function_that_has_a_pid_is_translated(build_dir, on_gpu, monkeypatch):
    if on_gpu:
        pytest.skip("needs a compiler")
    monkeypatch.syspath_prepend(HERE.parents[1] / "api")
    from generator import headers

    commands = json.loads((build_dir / "compile_commands.json").read_text())
    (command,) = [each["command"] for each in commands if each["file"].endswith("client/nvml/pids.c")]
    options = [*re.findall(r"-I\S+|-isystem|(?<=-isystem )\S+", command), "-DNVML_NO_UNVERSIONED_FUNC_DEFS"]
    text = headers.preprocess("cc", ["nvml.h"], options)
    structs = headers.struct_members(text)

    def has_pid(members):
        return any(each.name in ("pid", "pids") or has_pid(structs.get(each.base, [])) for each in members)

    prototypes = headers.prototypes(text, "nvmlReturn_t")
    translated = re.findall(r"\{OB_(nvml\w+),", (HERE.parents[1] / "src/client/nvml/pids.c").read_text())
    assert {name for name, each in prototypes.items() if has_pid(each.parameters)} == set(translated)
