"""What cannot work on a remote GPU names itself once when it is tried, and not when it is only loaded."""

import importlib.util
import sys
from pathlib import Path

import pytest

START = "import ctypes as c, sys\n"


def run_python(remote, code, *arguments):
    done = remote.run(*remote.foreign(sys.executable, "-c", START + code, *arguments))
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), done.stderr.splitlines()


@pytest.mark.parametrize(
    ("name", "library", "functions", "error"),
    [
        ("NVDEC", "libnvcuvid.so", ["cuvidGetDecoderCaps", "cuvidCreateVideoParser", "cuvidCreateDecoder"], 801),
        ("NVENC", "libnvidia-encode.so", ["NvEncodeAPIGetMaxSupportedVersion", "NvEncodeAPICreateInstance"], 1),
        ("OptiX", "libnvoptix.so", ["optixQueryFunctionTable"], 7800),
    ],
)
def test_a_library_of_the_drivers_loads_and_names_itself_when_used(remote, name, library, functions, error):
    load = f"found = [getattr(c.CDLL('{library}' + end), each) for each in {functions} for end in ('.1', '')]\n"
    assert run_python(remote, load) == ([], [])
    results, (line,) = run_python(remote, load + "print(*(each(None) for each in found))")
    assert results == [str(error)] * 2 * len(functions)
    assert line.startswith(f"outboard: {name}") and "is not supported on a remote GPU" in line


def test_nvjpegs_questions_to_the_video_decoder_fail_quietly(remote):
    code = "print(*(getattr(c.CDLL('libnvcuvid.so.1'), each)(None) for each in sys.argv[1:]))"
    assert run_python(remote, code, "__std_2U4S4U_X08", "__std_2U4S4AD_X08") == (["801", "801"], [])


def check_cufile(remote, library):
    load = "cufile = c.CDLL(sys.argv[1]); print(c.CDLL('libcuda.so.1').cuInit(0))\n"
    assert run_python(remote, load, library) == (["0"], [])
    _, lines = run_python(remote, load + "cufile.cuFileDriverOpen(); cufile.cuFileDriverOpen()", library)
    assert sum(line.startswith("outboard: cuFile") for line in lines) == 1, lines


def test_cufile_names_itself_when_it_starts(remote, build_dir):
    check_cufile(remote, build_dir / "tests/absent/libcufile.so.0")


def nvidias(pattern):
    """From NVIDIA's Python packages."""
    spec = importlib.util.find_spec("nvidia")
    found = [
        each for folder in (spec.submodule_search_locations if spec else []) for each in Path(folder).glob(pattern)
    ]
    return found[0] if found else pytest.skip(f"needs {pattern}")


@pytest.mark.gpu
def test_nvidias_cufile_names_itself(remote, tmp_path, monkeypatch):
    if not Path("/proc/modules").exists():
        pytest.skip("cuFile never starts on a kernel without modules")
    monkeypatch.chdir(tmp_path)  # for its log
    check_cufile(remote, nvidias("*/lib/libcufile.so.0"))


DECODE_JPEG = """
import torch, torchvision.io as io
ramp = torch.arange(128, dtype=torch.uint8).expand(3, 64, 128).contiguous()
print(int((io.decode_jpeg(io.encode_jpeg(ramp), device="cuda").cpu().int() - ramp).abs().max()) <= 4)
"""


@pytest.mark.gpu
def test_nvjpeg_decodes_without_the_video_decoder(remote):
    if importlib.util.find_spec("torchvision") is None:
        pytest.skip("needs torchvision")
    results, lines = run_python(remote, DECODE_JPEG)
    assert results == ["True"] and not any("NVDEC" in line for line in lines), lines
