"""What the driver's generator will not let through."""

from pathlib import Path

import pytest

API = Path(__file__).parents[2] / "api"
HEADER = """
typedef enum { CUDA_SUCCESS } CUresult;
typedef struct CUstream_st *CUstream;
typedef struct { int size; } CUplain;
typedef struct { struct { CUstream stream; } inner; } CUholder;
CUresult cuFill(void *bytes, int size, const CUplain *plain, CUstream stream);
CUresult cuFill_ptsz(void *bytes, int size, const CUplain *plain, CUstream stream);
CUresult cuHold(const CUholder *holder);
"""
OTHERS = "".join(f"cuProfiler{name} unsupported\n" for name in ("Initialize", "Start", "Stop"))
FILL, HOLD = "cuFill waited op=0 bytes=out[size]\n", "cuHold waited op=1 server\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(API)
    from generator import cuda_model

    def from_text(text):
        (tmp_path / "api/cuda").mkdir(parents=True)
        (tmp_path / "api/cuda/all.api").write_text(OTHERS + text)
        (tmp_path / "cuda.h").write_text(HEADER)
        for name in ("cudaTypedefs.h", *cuda_model.GRAPHICS_TYPEDEFS):
            (tmp_path / name).write_text("")
        return cuda_model.load("cc", tmp_path, str(tmp_path))

    return from_text


def test_parameters_get_their_directions(load):
    call = load(FILL + HOLD).calls["cuFill"]
    assert [argument.mode for argument in call.arguments] == ["out", "value", "in", "handle"]
    assert call.per_thread_name == "cuFill_ptsz"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (HOLD, "no annotation for: cuFill"),
        (FILL + HOLD + "cuGone waited op=2", "cuGone: no header declares it"),
        (FILL + HOLD + FILL, "cuFill: already annotated"),
        ("cuFill waited op=0\n" + HOLD, "bytes needs a direction and a size"),
        (FILL + "cuHold waited op=1", "holder holds pointers"),
        (FILL + "cuHold waited sever", "unknown word sever"),
        (FILL + "cuHold posted server", "needs a `client` function"),
    ],
)
def test_a_mistake_fails_the_build(load, text, complaint):
    from generator.annotations import AnnotationError

    with pytest.raises(AnnotationError, match=complaint):
        load(text)
