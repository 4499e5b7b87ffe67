"""How the plug-ins get into a job's interpreter, and that they disturb nothing there."""

import sys

import pytest

RELAXED = {"OUTBOARD_RELAXED": "1"}


def python(remote, code, **env):
    result = remote.run(sys.executable, "-c", code, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


@pytest.mark.parametrize("env", [{}, RELAXED], ids=["plain", "relaxed"])
def test_the_users_sitecustomize_runs_and_is_the_one_imported(remote, tmp_path, env):
    (tmp_path / "sitecustomize.py").write_text("import sys; print('ran'); sys.path.append('/added'); mine = 1")
    code = "import sys, sitecustomize, jax_plugins; print(sitecustomize.mine, '/added' in sys.path)"
    assert python(remote, code, PYTHONPATH=str(tmp_path), **env) == "ran\n1 True"


def test_an_error_in_the_users_sitecustomize_is_reported(remote, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import no_such_module")
    result = remote.run(sys.executable, "-c", "import jax_plugins", env={"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 0 and "no_such_module" in result.stderr


def test_start_up_imports_nothing_else(remote):
    code = "import sys; print(*sys.modules)"
    plain, relaxed = (set(python(remote, code, **env).split()) for env in ({}, RELAXED))
    assert relaxed - plain == {"outboard_plugins", "outboard_plugins.imports"}


def test_a_callback_follows_the_import_and_leaves_no_trace(remote, tmp_path):
    (tmp_path / "watched.py").write_text("value = 7")
    code = """
import importlib.util
from outboard_plugins.imports import when_imported
when_imported("watched", lambda module: print("before", module.value))
when_imported("absent", print)
print(importlib.util.find_spec("watched").loader.is_package("watched"), importlib.util.find_spec("absent"))
import watched
when_imported("watched", lambda module: print("after", module.value))
print(type(watched.__loader__).__name__, type(watched.__spec__.loader).__name__)
"""
    printed = python(remote, code, PYTHONPATH=str(tmp_path))
    assert printed == "False None\nbefore 7\nafter 7\nSourceFileLoader SourceFileLoader"


@pytest.mark.parametrize(
    ("package", "module", "version", "said"),
    [
        ("torch", "torch", "1.13.1", "printing tensors, because it knows torch 2.6 to"),
        ("torch", "torch", "2.11.0+cu130", "this torch 2.11.0+cu130 is not as it expects"),
        ("transformers", "transformers.generation.utils", "6.0.0.dev0", "and this is 6.0.0.dev0"),
    ],
)
def test_a_plug_in_steps_aside_for_what_it_does_not_know(remote, tmp_path, package, module, version, said):
    (tmp_path / package / "generation").mkdir(parents=True)
    (tmp_path / package / "generation/utils.py").touch()
    (tmp_path / package / "__init__.py").write_text(f"__version__ = {version!r}")
    assert python(remote, f"import {module}", PYTHONPATH=str(tmp_path)) == ""
    result = remote.run(sys.executable, "-c", f"import {module}", env={"PYTHONPATH": str(tmp_path), **RELAXED})
    assert result.returncode == 0 and said in result.stderr and result.stderr.count("\n") == 1
