"""The generated part of the docs is current."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_table_of_functions_is_current(tmp_path):
    page = shutil.copytree(ROOT / "docs", tmp_path / "docs") / "compatibility.md"
    subprocess.run([sys.executable, "-B", "-m", "generator.cuda_docs", page], cwd=ROOT / "api", check=True)
    assert page.read_text() == (ROOT / "docs/compatibility.md").read_text(), "run make docs"
