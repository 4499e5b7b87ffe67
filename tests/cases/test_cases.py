"""Programs on the CUDA runtime, each a behaviour that remoting gets wrong easily. Each prints `ok`."""

import sys
from pathlib import Path

import pytest
from launchers import environment_for

HERE = Path(__file__).parent
MARKS = {
    "graphs_driven_from_the_device": pytest.mark.gpu,  # the CPU has no device runtime
    "large_heap_and_stack": pytest.mark.gpu,  # nor a device heap
    "nvrtc_and_link": pytest.mark.gpu,  # its kernels exist only at run time
    "pitched_copies_and_textures": pytest.mark.gpu,  # the CPU has no texture unit
    "out_of_memory_recovery": pytest.mark.whole_gpu,
}
PROGRAMS = [pytest.param(path.stem, marks=MARKS.get(path.stem, ())) for path in sorted(HERE.glob("*.cu"))]


@pytest.mark.gpu  # the runtime needs undocumented tables, which the test driver lacks
@pytest.mark.parametrize("name", PROGRAMS)
def test_natively(direct, build_dir, name):
    assert direct.check(build_dir / "tests/cases" / name) == "ok\n"


@pytest.mark.parametrize("name", PROGRAMS)
def test_through_outboard(request, remote, build_dir, name):
    if name in ("host_memory_below_one_tib", "limited_address_space"):  # sanitizers need those addresses
        request.getfixturevalue("plain_build")
    done = remote.run(build_dir / "tests/cases" / name, env=environment_for(name))
    if "no io_uring here" in done.stderr:
        pytest.skip("this kernel refuses io_uring")
    assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr + remote.server_log()


def test_cuda_visible_devices(each_way):
    assert each_way.check(*each_way.foreign(sys.executable, HERE / "cuda_visible_devices.py")) == "ok\n"
