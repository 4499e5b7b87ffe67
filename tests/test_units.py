"""Runs the C unit tests that CMake knows, so that one command and one summary cover everything."""

import json
import subprocess


def pytest_generate_tests(metafunc):
    build = metafunc.config.getoption("--build-dir")
    names = []
    if not metafunc.config.getoption("--gpu"):  # they use no driver, and a bundle has no list of them
        listing = subprocess.run(["ctest", "--show-only=json-v1"], cwd=build, capture_output=True, check=True)
        names = [test["name"] for test in json.loads(listing.stdout)["tests"]]
    metafunc.parametrize("name", names)


def test_unit(build_dir, name):
    command = ["ctest", "--output-on-failure", "--no-tests=error", "--timeout", "150", "-R", f"^{name}$"]
    done = subprocess.run(command, cwd=build_dir, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
