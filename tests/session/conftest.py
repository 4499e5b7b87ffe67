"""A small driver for the generator to work on."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROFILER = "".join(f"cuProfiler{name} unsupported\n" for name in ("Initialize", "Start", "Stop"))


@pytest.fixture
def load_api(tmp_path, monkeypatch):
    """Reads a `cuda.h`, its annotations, and a header of commands of our own."""
    monkeypatch.syspath_prepend(ROOT / "api")
    from generator import cuda_model

    def load(header, annotations, own=""):
        files = dict.fromkeys(("cudaTypedefs.h", *cuda_model.GRAPHICS_TYPEDEFS), "")
        files["cuda.h"] = "#pragma once\ntypedef enum { CUDA_SUCCESS } CUresult;\n" + header
        files["api/cuda/all.api"] = PROFILER + annotations
        files["src/protocol/cuda/own.h"] = '#pragma once\n#include "cuda.h"\n' + own
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return cuda_model.load("cc", tmp_path, str(tmp_path))

    return load
