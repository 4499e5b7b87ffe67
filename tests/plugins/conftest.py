import importlib

import pytest


@pytest.fixture
def plugin(build_dir, monkeypatch):
    """Imports a module of the built plug-ins. They have said nothing yet."""
    monkeypatch.syspath_prepend(build_dir / "lib/outboard/python")
    importlib.import_module("outboard_plugins")._said.clear()
    return lambda name: importlib.import_module(f"outboard_plugins.{name}")
