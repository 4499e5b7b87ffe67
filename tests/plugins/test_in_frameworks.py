"""Runs the tests that need PyTorch and transformers in the Python that `scripts/setup integration` fetches for them."""

import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PYTHON = HERE.parents[1] / ".deps/frameworks/bin/python"


@pytest.mark.integration
@pytest.mark.timeout(900)
def test_the_plug_ins_with_their_frameworks(plain_build, tmp_path):
    if not PYTHON.exists():
        pytest.skip("run scripts/setup integration, with micromamba on x86-64")
    command = [PYTHON, "-m", "pytest", HERE / "test_generate.py", HERE / "test_printing.py", "-q", "--tb=short"]
    command += ["-p", "no:cacheprovider", f"--build-dir={plain_build}", f"--basetemp={tmp_path / 'inner'}"]
    done = subprocess.run(["env", "OMP_NUM_THREADS=1", *command], capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
