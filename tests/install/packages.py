"""The wheels and the .deb in dist/. Too slow for every run: `make test-packages` builds them and runs this."""

import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from test_install import ROOT, output_of

RIGHT = "16384 of 16384 results are right"
GLIBC = re.compile(r"lib(c|m|dl|rt|util|pthread)\.so\.\d|ld-linux.*")
OWN = {"libcuda.so.1", "libnvidia-ml.so.1", "liboutboard.so.1"}
OWN |= {"libnvcuvid.so.1", "libnvidia-encode.so.1", "libnvoptix.so.1", "liboutboard_cupti.so"}
USE_THE_PACKAGE = """
import ctypes, subprocess, sys, time, pathlib, outboard
server = subprocess.Popen([sys.executable, "-m", "outboard", "serve", "--listen", "127.0.0.1:0", "--port-file", "port",
                           "--key-file", "key", "--driver", sys.prefix + "/lib/outboard/demo/test-driver.so"])
try:
    while server.poll() is None and not pathlib.Path("port").exists():
        time.sleep(0.01)
    outboard.connect("127.0.0.1:" + open("port").read().strip(), key_file="key")
    assert ctypes.CDLL("libcuda.so").cuInit(0) == 0
    import jax_plugins
    assert ctypes.CDLL("libcupti.so.13").cuptiActivityFlushAll(0) == ctypes.CDLL(None).cuptiActivityFlushAll(0) == 0
    subprocess.run([sys.executable, "-m", "outboard", "store", "put", "x", "-", "--dtype=int8"], input=b"12")
    assert outboard.Store().describe("x").shape == (2,)
finally:
    server.kill()
    server.wait()
"""


def built(pattern):
    return max((ROOT / "dist").glob(pattern), key=os.path.getmtime)


def unpack_wheel(arch, folder):
    """As pip would lay it out, but for any architecture."""
    zipfile.ZipFile(built(f"*_{arch}.whl")).extractall(folder)
    [data] = folder.glob("*.data")
    (data / "scripts").rename(data / "data/bin")
    for path in data.rglob("*"):
        path.chmod(0o755)
    return data / "data"


def check_linking(folder):
    programs = [path for path in folder.rglob("*") if path.is_file() and path.read_bytes().startswith(b"\177ELF")]
    assert len(programs) >= 7
    for path in programs:
        text = output_of("readelf", "--dynamic", "--version-info", path)
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", text)), default=0) <= 28, path
        assert {name for name in re.findall(r"NEEDED.*\[(.*)\]", text) if not GLIBC.fullmatch(name)} <= OWN, path
        assert all(folders.startswith("$ORIGIN") for folders in re.findall(r"R(?:UN)?PATH.*\[(.*)\]", text)), path
        assert str(ROOT).encode() not in path.read_bytes(), path


def install_and_use(python, source, folder):
    output_of(python, "-m", "venv", "--without-pip", folder / "venv")
    pip = (sys.executable, "-m", "pip", "--python", folder / "venv/bin/python")
    output_of(*pip, "install", source)
    assert RIGHT in output_of(folder / "venv/bin/outboard", "demo", cwd=folder)
    output_of(folder / "venv/bin/python", "-c", USE_THE_PACKAGE, cwd=folder)
    output_of(*pip, "uninstall", "-y", "outboard")
    assert not (folder / "venv/lib/outboard/libcuda.so.1").exists()


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13"])
def test_one_wheel_serves_every_python(version, tmp_path):
    python = shutil.which(f"python{version}")
    # A version manager leaves a stand-in on the PATH for versions that are not selected.
    if not python or subprocess.run([python, "--version"], capture_output=True, check=False).returncode != 0:
        pytest.skip(f"python{version} is not on the PATH")
    install_and_use(python, built(f"*_{platform.machine()}.whl"), tmp_path)


@pytest.mark.timeout(1800)
def test_pip_builds_from_a_git_url(tmp_path):
    install_and_use(sys.executable, f"git+file://{ROOT}", tmp_path)


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_a_wheel_needs_only_glibc_2_28(arch, tmp_path):
    unpack_wheel(arch, tmp_path)
    check_linking(tmp_path)


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_the_client_runs_on_glibc_2_28(arch, remote, tmp_path):
    """With that glibc itself, under QEMU for the other architecture, and a server of this machine's."""
    prefix = unpack_wheel(arch, tmp_path / "wheel")
    glibc = ROOT / f".deps/compiler-{arch}/{arch}-conda-linux-gnu/sysroot/lib64"
    [loader] = glibc.glob("ld-linux-*")
    run = [loader, "--library-path", f"{glibc}:{prefix}/lib/outboard"]
    run[:0] = [] if arch == platform.machine() else [f"qemu-{arch}"]
    settings = {"OUTBOARD_SERVER": remote.address, "OUTBOARD_KEY_FILE": str(remote.folder / "key")}
    assert "NAME" in output_of(*run, prefix / "bin/outboard", "store", "ls", **settings)
    if arch == platform.machine():  # QEMU 7 spends memory on each page of the 4 TiB that the shim reserves
        assert RIGHT in output_of(*run, prefix / "lib/outboard/demo/saxpy", **settings)


def test_the_deb(tmp_path):
    output_of("dpkg-deb", "--extract", built("*_amd64.deb" if platform.machine() == "x86_64" else "*.deb"), tmp_path)
    check_linking(tmp_path)
    assert RIGHT in output_of(tmp_path / "usr/bin/outboard", "demo")
    output_of(sys.executable, "-c", "import outboard", PYTHONPATH=str(tmp_path / "usr/lib/python3/dist-packages"))
    unit = tmp_path / "lib/systemd/system/outboard.service"
    unit.write_text(unit.read_text().replace("=/usr/bin/", f"={tmp_path}/usr/bin/"))
    output_of("systemd-analyze", "verify", "--man=no", "--recursive-errors=no", unit)
    output_of("systemd-analyze", "security", "--offline=yes", "--threshold=30", unit)
