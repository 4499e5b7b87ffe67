"""A client and a server whose operations differ work together, and only the calls that differ fail.

The other tree is this one with some annotations changed. Only its generated files are compiled; the rest is linked
from this build."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from c_facts import ROOT

SHIM, COMMAND = "lib/outboard/libcuda.so.1", "bin/outboard"
LATER = "999.0.0"
NOT_SUPPORTED = 801

# Makes each call twice, and then does some work. Prints each function's results.
PROGRAM = """
import ctypes as c, json
cuda, results = c.CDLL('libcuda.so.1'), {}
def call(name, *arguments):
    results.setdefault(name, []).append(getattr(cuda, name)(*arguments))
context, event, address = c.c_void_p(), c.c_void_p(), c.c_uint64()
word, room = c.c_uint32(), c.create_string_buffer(64)
call('cuInit', 0)
call('cuDevicePrimaryCtxRetain', c.byref(context), 0)
call('cuCtxSetCurrent', context)
call('cuEventCreate', c.byref(event), 0)
call('cuEventRecord', event, None)
call('cuEventSynchronize', event)
call('cuMemAlloc_v2', c.byref(address), c.c_size_t(4))
for _ in range(2):
    call('cuCtxGetDevice', room)
    call('cuProfilerStart')
    call('cuDeviceGetPCIBusId', room, 64, 0)
    call('cuEventElapsedTime', room, event, event)
    call('cuMemsetD8_v2', address, 1, c.c_size_t(4))
    call('cuMemsetD32_v2', address, 7, c.c_size_t(1))
call('cuMemcpyDtoH_v2', c.byref(word), address, c.c_size_t(4))
print(json.dumps({'results': results, 'word': word.value}))
"""
EDITS = {
    r"(cuCtxGetDevice +).*": r"\1waited why=state op={next}",  # gains an operation
    r"(cuProfilerStart +).*": r"\1unsupported",  # loses one, which leaves a gap in the numbers
    r"pciBusId=text": "pciBusId=out",  # other bytes
    r"(obEventElapsedTime +\w+)": r"\1 revision=99",  # the same bytes with another meaning
    r"(cuMemsetD8Async +\w+)": r"\1 revision=99",  # and in a posted operation
}
CHANGED = {"cuDeviceGetPCIBusId", "cuEventElapsedTime", "cuMemsetD8_v2"}


def last_command(build, target):
    listed = subprocess.check_output(["ninja", "-C", build, "-t", "commands", target], text=True)
    return listed.splitlines()[-1]


def generate(build, tree, edits):
    shutil.copytree(ROOT / "api", tree / "api")
    (tree / "src").symlink_to(ROOT / "src")
    texts = {path: path.read_text() for path in (tree / "api/cuda").glob("*.api")}
    next_number = 1 + max(int(number) for text in texts.values() for number in re.findall(r"\bop=(\d+)", text))
    for pattern, replacement in edits.items():
        (path,) = [path for path, text in texts.items() if re.search(pattern, text)]
        texts[path] = re.sub(pattern, replacement.format(next=next_number), texts[path], count=1)
        path.write_text(texts[path])
    command = last_command(build, "generated/cuda.stamp")
    command = command.replace(f"{ROOT}/api", f"{tree}/api").replace(f"{build}/generated", f"{tree}/generated")
    subprocess.run(command, shell=True, check=True)


def compile_what_differs(build, tree, release):
    """Returns the new object for each of the build's own."""
    changed = {
        path.name
        for path in tree.glob("generated/*.[ch]")
        if path.read_text() != (build / "generated" / path.name).read_text()
    }
    commands, objects = [], {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        if source.parent == build / "generated" and (tree / "generated" / source.name).exists():
            if not changed & {source.name, "calls.h"}:
                continue
            source = tree / "generated" / source.name
        elif source != ROOT / "src/protocol/release.c":
            continue
        compiler, *options, _, own, _, _ = shlex.split(entry["command"])
        objects[own] = tree / f"{source.stem}.o"
        version = ["-UOB_VERSION_STRING", f'-DOB_VERSION_STRING="{release}"']
        commands.append([compiler, f"-I{tree}", *options, *version, "-O0", "-g0", "-o", objects[own], "-c", source])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda command: subprocess.run(command, cwd=build, check=True), commands))
    return objects


def build_other_tree(build, tree, edits, release):
    generate(build, tree, edits)
    objects = compile_what_differs(build, tree, release)
    for target, foreign in ((SHIM, "server_"), (COMMAND, "client_")):
        (tree / target).parent.mkdir(parents=True)
        (command,) = [part for part in last_command(build, target).split("&&") if " -o " in part]
        compiler, *words = [str(tree / word) if word == target else word for word in shlex.split(command)]
        # An object that comes first keeps the linker from taking its namesake out of an archive.
        new = [path for path in objects.values() if not path.name.startswith(foreign)]
        subprocess.run([compiler, "-s", *new, *(word for word in words if word not in objects)], cwd=build, check=True)
    return tree


def meet(lab, client, server=None):
    """Runs the program with one tree's shim, on a new server of another tree's or else on the last one."""
    if server:
        lab.outboard = server / COMMAND
        lab.open()
    done = lab.finish(sys.executable, "-Sc", PROGRAM, env={"LD_LIBRARY_PATH": str((client / SHIM).parent)})
    printed = json.loads(done.stdout)
    failed = {name: results for name, results in printed["results"].items() if any(results)}
    return failed, printed["word"], done.stderr.splitlines()


def test_only_the_calls_that_differ_fail(lab, tmp_path_factory):
    own, release = lab.build_dir, lab.cli("--version").stdout.split()[1]
    later = build_other_tree(own, tmp_path_factory.mktemp("later"), EDITS, LATER)
    for client, server, missing, older in (
        (own, later, "cuProfilerStart", "client"),
        (later, own, "cuCtxGetDevice", "server"),
    ):
        failed, word, lines = meet(lab, client, server)
        if client == later:
            assert failed.pop("cuProfilerStart") == [NOT_SUPPORTED] * 2  # as in any tree that lacks it
            lines.remove("outboard: cuProfilerStart is not supported on a remote GPU")
        assert failed == dict.fromkeys(CHANGED | {missing}, [NOT_SUPPORTED] * 2)
        assert word == 7
        assert sorted(line.split()[1] for line in lines) == sorted(failed)
        for line in lines:
            assert LATER in line and release in line and line.endswith(f"upgrade Outboard on the {older}")

    assert meet(lab, own) == ({}, 7, [])
    assert len(list(lab.home.rglob("answers/*"))) == 3, "each pair of builds remembers its own answers"
    assert meet(lab, own) == ({}, 7, [])
    assert len(list(lab.home.rglob("answers/*"))) == 3


def test_there_is_no_session_if_an_essential_operation_differs(lab, tmp_path_factory):
    edits = {r"(obHello +\w+)": r"\1 revision=99"}
    own, later = lab.build_dir, build_other_tree(lab.build_dir, tmp_path_factory.mktemp("later"), edits, LATER)
    for client, server, older in ((own, later, "client"), (later, own, "server")):
        failed, _, lines = meet(lab, client, server)
        assert "cuInit" in failed
        assert len(lines) == 1 and f"upgrade Outboard on the {older}" in lines[0], lines


def test_a_release_with_the_same_operations_works_in_silence(lab, tmp_path_factory):
    own, later = lab.build_dir, build_other_tree(lab.build_dir, tmp_path_factory.mktemp("later"), {}, LATER)
    assert meet(lab, own, later) == meet(lab, later, own) == ({}, 7, [])
