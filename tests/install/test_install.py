"""`cmake --install`, and what it installs. packages.py has the slow checks of the wheel and the .deb."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from launchers import clean_environment

ROOT = Path(__file__).parents[2]


def output_of(*command, cwd=None, **env):
    done = subprocess.run(command, cwd=cwd, env=clean_environment() | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(plain_build, on_gpu, tmp_path_factory):
    """Moved after it was installed, so nothing in it may name its own place."""
    if on_gpu:
        pytest.skip("a bundle cannot be installed")
    folder = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", plain_build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_an_installation_works_from_anywhere(prefix, tmp_path):
    (tmp_path / "outboard").symlink_to(prefix / "bin/outboard")
    assert "16384 of 16384 results are right" in output_of(tmp_path / "outboard", "demo", OUTBOARD_LANES="wrong")

    flags = output_of("pkg-config", "--cflags", "--libs", "outboard", PKG_CONFIG_PATH=str(prefix / "lib/pkgconfig"))
    output_of("cc", ROOT / "examples/messages.c", *flags.split(), "-o", tmp_path / "messages")
    output_of(tmp_path / "messages", LD_LIBRARY_PATH=str(prefix / "lib"))

    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(user C)\nfind_package(Outboard 0.1 REQUIRED)\n"
        f"add_executable(user {ROOT}/examples/messages.c)\n"
        "target_link_libraries(user Outboard::outboard Outboard::memory)\n"
    )
    output_of("cmake", "-G", "Ninja", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    output_of("cmake", "--build", "build", cwd=tmp_path)
    output_of(tmp_path / "build/user")


@pytest.mark.gpu
def test_the_demo_runs_on_the_gpu(build_dir):
    output = output_of(build_dir / "bin/outboard", "demo")
    assert "serving this machine's GPU" in output and "16384 of 16384 results are right" in output


@pytest.fixture
def share(plain_build, on_gpu):
    if on_gpu:
        pytest.skip("a bundle has no manual")
    return plain_build / "packaging/share"


def test_the_man_page_has_every_option(share):
    page = (share / "man/man1/outboard.1").read_text().replace("\\-", "-")
    flags = set(re.findall(r'"(--[a-z-]+)"', (ROOT / "src/cli/options/flags.c").read_text()))
    assert "--server" in flags
    assert {flag for flag in flags if flag + "\\fR" not in page} == set()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("se", "serve"), ("run --key-f", "--key-file"), ("run --key-file ", ""), ("run --server a -- bashbu", "bashbug")],
)
def test_bash_completes(share, typed, offered):
    script = 'source "$0"; COMP_WORDS=(outboard "$@"); COMP_CWORD=$#; _outboard; echo "${COMPREPLY[0]}"'
    completion = share / "bash-completion/completions/outboard"
    assert output_of("bash", "-c", script, completion, *typed.split(" "), PATH=os.defpath).strip() == offered
