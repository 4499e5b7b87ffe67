"""Each fuzzer, seeded and short. `make fuzz` runs them for longer."""

import re

import pytest
from fuzzers import NAMES, fuzz, write_seeds

# About a second of CPU time each, seeds included.
RUNS = {"commands": 60, "replies": 100, "frames": 2000, "nvml": 2000, "store": 3000}
USUAL_RUNS = 10000

# About three quarters of what the seeds reach. A fuzzer that stops at its program's start reaches far fewer.
LEAST_EDGES = {"commands": 4000, "replies": 4500, "nvml": 1700, "store": 1700, "tensor_files": 700, "settings": 550}
USUAL_LEAST_EDGES = 350

# The same inputs each time. Leaks are looked for at exit, because doing so after each input takes most of the time.
FLAGS = ["-seed=1", "--blind", "-keep_seed=1", "-reload=0", "-detect_leaks=0"]

# Where the generator wrote one line for each decoder.
DECODERS = {
    "commands": ("generated/server_calls.c", r"static CUresult decode_"),
    "nvml": ("generated/nvml/nvml_server.c", r"case OB_nvml"),
}


@pytest.mark.parametrize("name", NAMES)
def test_a_short_run_finds_nothing(plain_build, on_gpu, tmp_path, name):
    fuzz_build = plain_build.with_name("build-fuzz")
    program = fuzz_build / f"tests/fuzz/fuzz_{name}"
    if on_gpu or not program.exists():
        pytest.skip("needs the test driver, and `make fuzzers`")

    seeding = write_seeds(program, plain_build, tmp_path)
    assert seeding.passed, seeding.log
    if name in DECODERS:
        source, mark = DECODERS[name]
        count = (fuzz_build / source).read_text().count(mark)
        assert re.search(rf"^reached {count} of {count} decoders", seeding.log, re.MULTILINE), seeding.log

    seeds = fuzz(program, plain_build, tmp_path, "-runs=0", "-detect_leaks=0")
    assert seeds.edges >= LEAST_EDGES.get(name, USUAL_LEAST_EDGES), seeds.log[-8000:]

    runs = RUNS.get(name, USUAL_RUNS)
    outcome = fuzz(program, plain_build, tmp_path, f"-runs={runs}", *FLAGS)
    assert outcome.passed, outcome.log[-8000:]
    assert outcome.executions >= runs
