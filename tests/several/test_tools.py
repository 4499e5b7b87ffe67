"""NVML and nvidia-smi on several servers, and the route of a function that has no line in api/routes."""

import os
import re
from pathlib import Path

import pytest

# Lists COUNT GPUs, or those after -i.
SMI = """#!/bin/sh
all=$(seq 0 $((COUNT - 1)))
case "$*" in *"-i "*) all=$(echo "$*" | sed 's/.*-i //; s/ .*//; s/,/ /g');; esac
case "$*" in
-L*) for i in $all; do echo "GPU $i: Mock (UUID: GPU-$NAME$i)"; done;;
*noheader*) for i in $all; do echo "$NAME, $i"; done;;
--query-gpu*) echo "name, index"; for i in $all; do echo "$NAME, $i"; done;;
*) echo "$NAME got [$*]";;
esac
"""


def test_nvml_shows_one_list(serve, build_dir):
    pair = serve({"OUTBOARD_TEST_DEVICES": "2"}, {"OUTBOARD_TEST_DEVICES": "3"}, real=False)
    done = pair.run(build_dir / "tests/nvml/nvml_scenarios", "two_servers")
    assert done.stdout == "ok\n", done.stderr
    assert done.stderr == "outboard: nvmlDeviceRegisterEvents is not supported between the GPUs of two servers\n"


@pytest.mark.parametrize(
    "scenario", ["versioned_structs", "embedded_pointers", "counted_initialization", "threads_and_forks"]
)
def test_nvml_behaves_the_same_on_the_second_server(serve, build_dir, scenario):
    pair = serve({}, {}, real=False)  # the scenarios use device 1
    assert pair.check(build_dir / "tests/nvml/nvml_scenarios", scenario) == "ok\n"


def test_nvidia_smi_shows_one_list(serve, tmp_path):
    (tmp_path / "nvidia-smi").write_text(SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.defpath}"}
    pair = serve(path | {"COUNT": "2", "NAME": "a"}, path | {"COUNT": "2", "NAME": "b"}, real=False)
    a, b = pair.address.split(",")
    for arguments, wanted in {
        "-L": "".join(f"GPU {i}: Mock (UUID: GPU-{name})\n" for i, name in enumerate(["a0", "a1", "b0", "b1"])),
        "--query-gpu=name,index --format=csv": "name, index\na, 0\na, 1\nb, 2\nb, 3\n",
        "--query-gpu=name,index --format=csv,noheader -i 1,3": "a, 1\nb, 3\n",
        "--query-gpu=name,index --format=csv -i 2": "name, index\nb, 2\n",
        "-q --id=GPU-b1": "b got [-q --id=GPU-b1]\n",
        "-l 1 -i 3": "b got [-l 1 -i 1]\n",
        "": f"== {a}: its GPU 0 is device 0 of the job ==\na got []\n"
        f"== {b}: its GPU 0 is device 2 of the job ==\nb got []\n",
    }.items():
        assert pair.check("nvidia-smi", *arguments.split()) == wanted
    for arguments, phrase in {
        "-i 4": "does not name GPUs",
        "-l 1": "only one server",
        "dmon": "only one server",
    }.items():
        done = pair.run("nvidia-smi", *arguments.split())
        assert (done.returncode, done.stdout, phrase in done.stderr) == (2, "", True)


@pytest.mark.gpu
def test_the_real_nvidia_smi(pair):
    listed = pair.check("nvidia-smi", "-L")
    numbers = re.findall(r"^GPU (\d+):", listed, re.M)
    assert len(numbers) >= 2 and numbers == [str(i) for i in range(len(numbers))], listed
    assert pair.check("nvidia-smi", "--query-gpu=index", "--format=csv,noheader").split() == numbers


def test_a_new_function_is_routed_by_its_parameters_or_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "api")
    from generator import annotations, cuda_client, cuda_model, cuda_routes

    (tmp_path / "cuda.h").write_text("""
        typedef enum { CUDA_SUCCESS } CUresult;
        typedef int CUdevice;
        typedef struct CUevent_st *CUevent;
        typedef struct { CUdevice device; } CUinner;
        typedef struct CUouter_st { CUinner inner; } CUouter_v1;
        typedef CUouter_v1 CUouter;
        CUresult cuPlain(CUevent event, CUdevice device, CUdevice *found);
        CUresult cuNested(const CUouter *outer);
        CUresult cuListed(const CUdevice *devices);
    """)
    for name in ("cudaTypedefs.h", *cuda_model.GRAPHICS_TYPEDEFS):
        (tmp_path / name).write_text("")
    (tmp_path / "api/cuda").mkdir(parents=True)
    lines = [f"cu{name} waited why=state op={number}\n" for number, name in enumerate(["Plain", "Nested", "Listed"], 1)]
    lines += [f"cuProfiler{name} local client\n" for name in ("Initialize", "Start", "Stop")]
    (tmp_path / "api/cuda/all.api").write_text("".join(lines))
    api = cuda_model.load("cc", tmp_path, str(tmp_path))
    routes, plain = cuda_routes.Routes(api), api.calls["cuPlain"]
    route, encoder = "".join(routes.body(plain)), "".join(cuda_client.encoder_body(api, plain))
    assert "ob_session_of(event)" in route and "ob_route_device(&route_, device)" in route
    assert "device = ob_device_to_wire" in encoder and "*found = ob_device_from_wire" in encoder
    for name in ("cuNested", "cuListed"):
        with pytest.raises(annotations.AnnotationError, match="holds device ordinals"):
            list(routes.body(api.calls[name]))
